"""Playing whole episodes on given seeds with a policy's most likely actions."""

import contextlib
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import spaces

from ...envs.errors import ProtocolError
from ..batches import allocate, setter
from ..randomness import seeded_globally
from ..worlds.replica import Replica
from ..worlds.scores import Outcome
from .actor import Actor
from .jobs import ReplicaJob
from .stream import stream
from .validation import bad_observation

# How often an episode is started on its seed before the seed is reported as unfinished.
MAX_TRIES = 20
CAREFUL_QUIET_S = 0.01


class EvalEpisode(NamedTuple):
    """How an episode on one of an evaluation's seeds went. A crowd plays several on each."""

    seed: int
    # None if faults cut every try.
    outcome: Outcome | None
    # It was stopped at the step limit.
    endless: bool = False


@dataclass
class Player:
    """The player of evaluation episodes on one replica, with one row of an actor."""

    replica: Replica
    actor: Actor
    row: int
    max_steps: int
    # No other episode runs meanwhile, so the process's generators can follow this one's seed.
    is_alone: bool
    # Is shown the replica, and the number of steps so far, before each action.
    watch: Callable[[Replica, int], None] | None = None

    def play(self, seeds: Sequence[int], episodes: list[EvalEpisode]) -> ReplicaJob:
        """A cut episode is played again on its seed: leaving it out would favour short episodes."""
        replica, waiting, tries = self.replica, deque(seeds), Counter[int]()
        # By seed, those whose connection has not yet been seen to be in step.
        unconfirmed: dict[int, list[EvalEpisode]] = {}
        has_faults = False
        # Whether to wait for silence after each step of the next episode, and whether that has been done.
        is_careful = was_careful = False
        while waiting:
            seed, incarnation = waiting.popleft(), replica.incarnation
            tries[seed] += 1
            with seeded_globally(seed) if self.is_alone else contextlib.nullcontext():
                replica.begin(seed)
                played = yield from self._episodes(seed, is_careful)
            if replica.incarnation != incarnation:
                has_faults = True
                waiting.extend(unconfirmed)
                unconfirmed.clear()
            if not played and tries[seed] < MAX_TRIES:
                waiting.appendleft(seed)
                continue
            for outcome in (episode.outcome for episode in played if episode.outcome):
                if not math.isfinite(outcome.reward + outcome.wrapped_reward):
                    raise ProtocolError(f"the env's reward is NaN or infinite in the episode with seed {seed}.")
            unconfirmed[seed] = played or [EvalEpisode(seed, None)]
            is_careful, was_careful = False, was_careful or is_careful
            if has_faults or not waiting or not (replica.stack and replica.stack.typed):
                # A server may hang up after each episode. So may one that got a shifted action after an episode's end.
                if replica.confirm_pairing() or was_careful:
                    episodes += itertools.chain(*unconfirmed.values())
                else:
                    is_careful = True
                    waiting.extend(unconfirmed)
                unconfirmed.clear()

    def _episodes(self, seed: int, is_careful: bool) -> Generator[None, None, list[EvalEpisode]]:
        """What the replica, which has just been reset, plays on the seed. Nothing if a fault cuts it."""
        replica, progress = self.replica, _EpisodeProgress(self, is_careful)
        yield from stream(replica, self.actor, self.row, progress)
        ended = replica.tally.take()
        if not ended and progress.was_cut():
            return []
        return [EvalEpisode(seed, ended or replica.tally.so_far(), endless=not ended)]


class ObservationCheck:
    """The check of one observation after another."""

    def __init__(self, space: spaces.Space) -> None:
        self._space, self._batch = space, allocate(space, 1)
        self._set = setter(self._batch)

    def __call__(self, observation: Any) -> None:
        self._set(0, observation)
        if found := bad_observation(self._batch, self._space):
            raise ProtocolError(found.problem)


class _EpisodeProgress:
    """A stream's consumer that wants steps until the env's own episode has ended, and keeps none of them."""

    noise = 0

    def __init__(self, player: Player, is_careful: bool) -> None:
        self._player, self._replica, self._is_careful = player, player.replica, is_careful
        self._incarnation, self._steps = player.replica.incarnation, 0
        self._check = ObservationCheck(player.actor.plan.observation_space)

    def was_cut(self) -> bool:
        return self._replica.incarnation != self._incarnation

    def prepare_step(self) -> bool:
        player, replica = self._player, self._replica
        if replica.tally.outcome or self.was_cut() or self._steps == player.max_steps:
            return False
        if player.watch:
            player.watch(replica, self._steps)
        self._check(replica.observation)
        return True

    def choose(self, action: Any, row: int) -> Any:
        return action

    def add_step(self, reward: float, terminated: bool, truncated: bool, info: Mapping[str, Any]) -> None:
        self._steps += 1
        if self._is_careful:
            self._replica.confirm_pairing(CAREFUL_QUIET_S)
        if (terminated or truncated) and not self._replica.tally.outcome:
            # A wrapper has ended it. Only its reset shows whether the env's own episode goes on.
            self._replica.begin()

    def lose_step(self) -> None:
        """`was_cut` shows it."""
