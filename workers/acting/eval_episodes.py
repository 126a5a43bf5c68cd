"""Playing whole episodes on given seeds with a policy's most likely actions."""

import contextlib
import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...envs.errors import ConnectionFault, ProtocolError
from ..batches import setter, take
from ..randomness import seeded_globally
from ..worlds.replica import Replica
from ..worlds.scores import Outcome
from .actor import Actor
from .scheduler import Job
from .validation import bad_observation

# How often an episode is started on its seed before the seed is reported as unfinished.
MAX_TRIES = 20
CAREFUL_QUIET_S = 0.01


class EvalEpisode(NamedTuple):
    seed: int
    # None if faults cut every try.
    outcome: Outcome | None
    # It was stopped at the step limit.
    endless: bool = False


@dataclass
class Player:
    """Plays evaluation episodes on one replica, with one row of an actor."""

    replica: Replica
    actor: Actor
    row: int
    max_steps: int
    # No other episode runs meanwhile, so the process's generators can follow this one's seed.
    is_alone: bool
    # Is shown the replica, and the number of steps so far, before each action.
    watch: Callable[[Replica, int], None] | None = None

    def play(self, seeds: Sequence[int], trials: list[EvalEpisode]) -> Job:
        """A cut episode is played again on its seed: leaving it out would favour short episodes."""
        replica, waiting, tries = self.replica, deque(seeds), Counter[int]()
        # Those whose connection has not yet been seen to be in step.
        unconfirmed: list[EvalEpisode] = []
        has_faults = False
        # Whether to wait for silence after each step of the next episode, and whether that has been done.
        is_careful = was_careful = False
        while waiting:
            seed, incarnation = waiting.popleft(), replica.incarnation
            tries[seed] += 1
            with seeded_globally(seed) if self.is_alone else contextlib.nullcontext():
                trial = yield from self._episode(seed, is_careful)
            if replica.incarnation != incarnation:
                has_faults = True
                waiting.extend(lost.seed for lost in unconfirmed)
                unconfirmed.clear()
            if not trial.outcome and tries[seed] < MAX_TRIES:
                waiting.appendleft(seed)
                continue
            unconfirmed.append(trial)
            is_careful, was_careful = False, was_careful or is_careful
            if has_faults or not waiting or not (replica.stack and replica.stack.typed):
                # A server may hang up after each episode. So may one that got a shifted action after an episode's end.
                if replica.confirm_pairing() or was_careful:
                    trials += unconfirmed
                else:
                    is_careful = True
                    waiting.extend(lost.seed for lost in unconfirmed)
                unconfirmed.clear()

    def _episode(self, seed: int, is_careful: bool) -> Generator[None, None, EvalEpisode]:
        replica, actor, row = self.replica, self.actor, self.row
        show, shown = setter(actor.observations), take(actor.observations, slice(row, row + 1))
        replica.begin(seed)
        incarnation = replica.incarnation
        for step in range(self.max_steps):
            if self.watch:
                self.watch(replica, step)
            show(row, replica.observation)
            if found := bad_observation(shown, actor.plan.observation_space, leading=1):
                raise ProtocolError(found[1])
            actor.starts[row], actor.noise[row] = not replica.length, 0
            yield
            with contextlib.suppress(ConnectionFault):
                _, terminated, truncated, _ = replica.step(actor.for_env(actor.actions[row]))
                if is_careful:
                    replica.confirm_pairing(CAREFUL_QUIET_S)
                if (terminated or truncated) and not replica.tally.outcome:
                    # A wrapper has ended it. Only its reset shows whether the env's own episode goes on.
                    replica.begin()
            if replica.tally.outcome:
                break
            if replica.incarnation != incarnation:
                return EvalEpisode(seed, None)
        ended = replica.tally.take()
        outcome = ended or replica.tally.so_far()
        if not math.isfinite(outcome.reward + outcome.wrapped_reward):
            raise ProtocolError(f"the env's reward is NaN or infinite in the episode with seed {seed}.")
        return EvalEpisode(seed, outcome, endless=not ended)
