"""Adding up the episodes of one replica."""

import contextlib
from collections.abc import Iterator

from .meter import EpisodeMeter
from .scores import Outcome


class EpisodeTally:
    """A replica's totals, from the steps that the algorithm sees and the env's own episodes, which a meter shows."""

    def __init__(self, meter: EpisodeMeter | None = None) -> None:
        self.meter = meter
        # That of the env's own episode, from when it ends until it is taken.
        self.outcome: Outcome | None = None
        self.discard()

    def add(self, reward: float, ended: bool) -> None:
        """One step, as it came out of the wrappers."""
        self._wrapped_reward += reward
        self._actions += 1
        self._was_ended = ended
        if self.meter.closed if self.meter and self.meter.has_stepped else ended:
            self.end()

    def end(self) -> None:
        """The episode has ended with the latest step."""
        self.outcome = self.so_far()
        self.discard()

    @contextlib.contextmanager
    def resetting(self) -> Iterator[None]:
        """Around a reset of the wrappers. After a lost life, it does not reach the env, whose episode goes on."""
        meter = self.meter
        resets = meter and meter.resets
        try:
            yield
        finally:
            if meter and meter.closed and self._was_ended:
                # A wrapper had ended its episode, and now it has ended the env's.
                self.outcome = self.so_far()
            if not (meter and meter.has_stepped) or meter.closed or meter.resets != resets:
                self.discard()
            self._was_ended = False

    def so_far(self) -> Outcome:
        if not (self.meter and self.meter.has_stepped):
            return Outcome(self._wrapped_reward, self._actions, self._wrapped_reward)
        reward, length = self.meter.closed[0] if self.meter.closed else (self.meter.reward, self.meter.length)
        return Outcome(reward, length, self._wrapped_reward, self.meter.has_paid)

    def take(self) -> Outcome | None:
        outcome, self.outcome = self.outcome, None
        return outcome

    def discard(self) -> None:
        """Forget the episode that is in progress."""
        self._wrapped_reward, self._actions, self._was_ended = 0.0, 0, False
        if self.meter:
            self.meter.closed.clear()
            self.meter.has_stepped = False
