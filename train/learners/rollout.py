"""A fragment in the shape of SB3's buffers, which have the same number of steps for every env."""

from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...workers.acting.fragments import Episode, Fragment, Segment
from ...workers.batches import Batch, each, setter, take


class SegmentEnd(NamedTuple):
    """The last step of a segment that ends an episode, and that segment with its number in the fragment."""

    step: int
    segment: Segment
    number: int


class Rollout:
    """A fragment with equally many steps from each replica, as arrays of [step, replica].

    `raw` has the env's own observations, and `seen` the same as the policy saw them.
    """

    def __init__(self, raw: Fragment, seen: Fragment, replicas: int) -> None:
        self.raw, self.seen, self.replicas = raw, seen, replicas
        self.steps = len(raw.rewards) // replicas
        self.actions, self.raw_rewards = self.by_step(raw.actions), self.by_step(raw.rewards)
        # As the algorithm learns from them.
        self.rewards = self.raw_rewards.copy()
        self.dones, self.truncated = np.zeros((2, self.steps, replicas), bool)
        self.ends: dict[int, list[SegmentEnd]] = defaultdict(list)
        # For each replica, the numbers of its first and its last segment.
        self.firsts, self.lasts = list[int](), [0] * replicas
        rows = 0
        for number, segment in enumerate(raw.segments):
            if segment.stream == len(self.firsts):
                self.firsts.append(number)
            self.lasts[segment.stream], rows = number, rows + segment.length
            if segment.ending != "paused":
                step = (rows - 1) % self.steps
                self.ends[step].append(SegmentEnd(step, segment, number))
                self.dones[step, segment.stream] = True
                self.truncated[step, segment.stream] = segment.ending != "terminated"
        # Whether each replica's first step starts an episode.
        self.starts = np.array([raw.segments[number].starts_episode for number in self.firsts])
        self.episodes: dict[int, list[Episode]] = defaultdict(list)
        for episode in sorted(raw.episodes):
            self.episodes[episode.step].append(episode)

    def by_step(self, rows: Batch) -> Batch:
        """A view of something that has a row for each step of the fragment."""
        return each(lambda array: array.reshape(self.replicas, self.steps, *array.shape[1:]).swapaxes(0, 1), rows)

    @cached_property
    def raw_timeline(self) -> Batch:
        """What a VecEnv would have shown before each step and after the last: after an ending, the new episode."""
        return self._timeline(self.raw)

    @cached_property
    def seen_timeline(self) -> Batch:
        return self._timeline(self.seen)

    def raw_successors(self) -> Batch:
        """The observation that each step led to: after an ending, the episode's last."""
        after = each(np.array, take(self.raw_timeline, slice(1, None)))
        for step, ends in self.ends.items():
            for end in ends:
                setter(after)((step, end.segment.stream), take(self.raw.last_observations, end.number))
        return after

    def truncations(self) -> list[SegmentEnd]:
        """The ends that a value must be bootstrapped for."""
        return [end for step in sorted(self.ends) for end in self.ends[step] if end.segment.ending != "terminated"]

    def infos(self, step: int) -> list[dict[str, Any]]:
        infos = self.raw.infos[step :: self.steps] or [{} for _ in range(self.replicas)]
        for info, flag in zip(infos, self.truncated[step].tolist(), strict=True):
            info["TimeLimit.truncated"] = flag
        for end in self.ends.get(step, ()) if self.raw.infos else ():
            infos[end.segment.stream]["terminal_observation"] = take(self.seen.last_observations, end.number)
        return infos

    def _timeline(self, fragment: Fragment) -> Batch:
        def timeline(steps: np.ndarray, last: np.ndarray) -> np.ndarray:
            whole = np.empty((self.steps + 1, *steps.shape[1:]), steps.dtype)
            whole[:-1], whole[-1] = steps, last[self.lasts]
            return whole

        return each(timeline, self.by_step(fragment.observations), fragment.last_observations)
