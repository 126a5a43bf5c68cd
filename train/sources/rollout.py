"""A fragment in the shape of SB3's buffers, which have the same number of steps for every env."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...workers.acting.fragments import Episode, Fragment, Segment
from ...workers.batches import Batch, each, setter, take


class SegmentEnd(NamedTuple):
    """Where a segment's last step lies in a rollout, and that segment with its number in the fragment."""

    step: int
    column: int
    segment: Segment
    number: int


class Rollout:
    """A fragment as arrays of [step, column]. With `pace=even`, each column is a replica.

    `raw` has the env's own observations, and `seen` the same as the policy sees them.
    """

    def __init__(self, raw: Fragment, seen: Fragment, columns: int) -> None:
        self.raw, self.seen, self.columns = raw, seen, columns
        self.steps = len(raw) // columns
        # Above the number of every stream in it. With crowds, that may be more than there are columns.
        self.stream_limit = max(segment.stream for segment in raw.segments) + 1
        self.actions, self.raw_rewards = self.by_step(raw.actions), self.by_step(raw.rewards)
        # As the algorithm learns from them.
        self.rewards = self.raw_rewards.copy()
        self.dones = np.zeros((self.steps, columns), bool)
        # Where the next step of a column does not follow from this one.
        self.breaks = self.dones
        # Those of episodes, by step.
        self.ends: dict[int, list[SegmentEnd]] = defaultdict(list)
        # For each column, the numbers of its first and its last segment.
        self.firsts, self.lasts = list[int](), [0] * columns
        rows = 0
        for number, segment in enumerate(raw.segments):
            rows += segment.length
            column, step = divmod(rows - 1, self.steps)
            if column == len(self.firsts):
                self.firsts.append(number)
            self.lasts[column] = number
            if segment.ending != "paused":
                self.ends[step].append(SegmentEnd(step, column, segment, number))
                self.dones[step, column] = True
        # Whether each column's first step starts an episode.
        self.starts = np.array([raw.segments[number].starts_episode for number in self.firsts])
        self.episodes: dict[int, list[Episode]] = defaultdict(list)
        for episode in sorted(raw.episodes, key=lambda episode: episode.row):
            self.episodes[episode.row % self.steps].append(episode)

    def by_step(self, rows: Batch) -> Batch:
        """A view of something that has a row for each step of the fragment."""
        return each(lambda array: array.reshape(self.columns, self.steps, *array.shape[1:]).swapaxes(0, 1), rows)

    def turns(self) -> Iterator[tuple[Any, Any]]:
        """The first step of every replica, then the second, and so on: indices of the replicas, and of their rows."""
        return ((slice(None), slice(step, None, self.steps)) for step in range(self.steps))

    @cached_property
    def raw_timeline(self) -> Batch:
        """What a VecEnv would have shown before each step and after the last: after an ending, the new episode."""
        return self._timeline(self.raw)

    @cached_property
    def seen_timeline(self) -> Batch:
        return self.raw_timeline if self.seen is self.raw else self._timeline(self.seen)

    def shown_after(self, step: int, raw: bool = False) -> Batch:
        """What a callback gets as the step's new observations."""
        return take(self.raw_timeline if raw else self.seen_timeline, step + 1)

    @cached_property
    def raw_successors(self) -> Batch:
        """The observation that each step led to: after an ending, the episode's last."""
        return self._successors(self.raw_timeline, self.raw)

    @cached_property
    def truncations(self) -> list[SegmentEnd]:
        """The breaks that a value must be bootstrapped for."""
        return [end for end in self._break_ends() if end.segment.ending != "terminated"]

    def to_bootstrap_from(self) -> Batch:
        """What the policy sees after each column's last step, and then after each of the `truncations`."""
        return take(self.seen.last_observations, [*self.lasts, *(end.number for end in self.truncations)])

    def infos(self, step: int) -> list[dict[str, Any]]:
        infos = self.raw.infos[step :: self.steps] or [{} for _ in range(self.columns)]
        for info in infos:
            info["TimeLimit.truncated"] = False
        for end in self.ends.get(step, ()):
            infos[end.column]["TimeLimit.truncated"] = end.segment.ending != "terminated"
            if self.raw.infos:
                infos[end.column]["terminal_observation"] = take(self.seen.last_observations, end.number)
        return infos

    def _break_ends(self) -> list[SegmentEnd]:
        return [end for step in sorted(self.ends) for end in self.ends[step]]

    def _timeline(self, fragment: Fragment) -> Batch:
        def timeline(steps: np.ndarray, last: np.ndarray) -> np.ndarray:
            whole = np.empty((self.steps + 1, *steps.shape[1:]), steps.dtype)
            whole[:-1], whole[-1] = steps, last.take(self.lasts, 0)
            return whole

        return each(timeline, self.by_step(fragment.observations), fragment.last_observations)

    def _successors(self, timeline: Batch, fragment: Fragment) -> Batch:
        after = each(np.array, take(timeline, slice(1, None)))
        for end in self._break_ends():
            setter(after)((end.step, end.column), take(fragment.last_observations, end.number))
        return after


class MixedRollout(Rollout):
    """A rollout of `pace=free`, or of crowds. The streams' steps lie end to end, and fill one column after another.

    No segment may cross from one column into the next. `weights` has, for each replica, how much one of its steps
    must count for all replicas to count alike.
    """

    def __init__(self, raw: Fragment, seen: Fragment, columns: int, weights: np.ndarray) -> None:
        super().__init__(raw, seen, columns)
        assert raw.behaviour is not None
        self.versions, self.log_probs = (self.by_step(raw.behaviour[name]) for name in ("version", "log_prob"))
        self._stream_of_row = raw.streams()
        self.streams = self.by_step(self._stream_of_row)
        self.replica_weights, self.weights = weights, weights[self.streams % len(weights)]
        self.breaks = self.dones.copy()
        self.breaks[:-1] |= self.streams[:-1] != self.streams[1:]

    def turns(self) -> Iterator[tuple[Any, Any]]:
        counts = np.bincount(self._stream_of_row)
        firsts = counts.cumsum() - counts
        for turn in range(counts.max()):
            replicas = np.flatnonzero(counts > turn)
            yield replicas, firsts[replicas] + turn

    def shown_after(self, step: int, raw: bool = False) -> Batch:
        return take(self.raw_successors if raw else self._seen_successors, step)

    def infos(self, step: int) -> list[dict[str, Any]]:
        infos = super().infos(step)
        for info, replica in zip(infos, (self.streams[step] % len(self.replica_weights)).tolist(), strict=True):
            info.setdefault("replica", replica)
        return infos

    @cached_property
    def _seen_successors(self) -> Batch:
        return self._successors(self.seen_timeline, self.seen)

    def _break_ends(self) -> list[SegmentEnd]:
        ends, rows = [], 0
        for number, segment in enumerate(self.raw.segments):
            rows += segment.length
            column, step = divmod(rows - 1, self.steps)
            if self.breaks[step, column]:
                ends.append(SegmentEnd(step, column, segment, number))
        return ends
