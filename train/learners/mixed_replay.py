"""Writing the rollouts of `pace=free` into a replay buffer, whose columns may be read as trajectories."""

import heapq
import itertools
from collections import defaultdict, deque
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from ...workers.batches import Batch, each, take
from ..sources.rollout import MixedRollout, Rollout
from ..sources.shares import MAX_WEIGHT
from .replay_buffers import ReplayWriter, Transitions

# The most steps of a replica that are kept together. HER's are its whole episode, up to the larger number.
LONGEST_RUN, LONGEST_HER_RUN = 64, 1000


class _Step(NamedTuple):
    """One column of `Transitions`, and whether its episode is cut short there."""

    before: Batch
    after: Batch
    action: np.ndarray
    reward: float
    done: bool
    info: dict[str, Any]
    is_cut: bool


class MixedReplayWriter(ReplayWriter):
    """A writer that sorts the steps into runs of one replica, and gives each run to the shortest column.

    A run that ends before its episode does is stored as a truncation. That of a slow replica is stored several times.
    A buffer that reads each step alone needs no runs, and gets every step at once.
    """

    def __init__(self, buffer: Any, replicas: int) -> None:
        super().__init__(buffer)
        self._reads_steps_alone = type(buffer) in (ReplayBuffer, DictReplayBuffer)
        is_her = isinstance(buffer, HerReplayBuffer)
        self._longest_run = min(LONGEST_HER_RUN, buffer.buffer_size // 2) if is_her else LONGEST_RUN
        self._rows: list[tuple[Transitions, list[int]]] = []
        # The open run of each replica, and the fraction of a copy that its earlier runs have left over.
        self._runs, self._owed = defaultdict[int, list[_Step]](list), defaultdict[int, float](float)
        self._columns = [deque[_Step]() for _ in range(replicas)]
        # A heap of how many steps each column has been given, and its number.
        self._lengths = [(0, column) for column in range(replicas)]

    def begin_fragment(self, rollout: Rollout) -> None:
        assert isinstance(rollout, MixedRollout)
        self._rollout = rollout
        # How often each replica's steps are to be stored, on average.
        self._copies = np.minimum(rollout.replica_weights / rollout.replica_weights.min(), MAX_WEIGHT).tolist()

    def add(self, row: Transitions, cut: list[int], is_last: bool) -> None:
        self._rows.append((row, cut))
        if is_last:
            self._sort_rows()
            self._write_whole_rows()

    def finish(self) -> None:
        """The longer columns give their surplus to the shorter, and the last row is filled up with repeats."""
        self._sort_rows()
        for replica in list(self._runs):
            self._close_run(replica)
        rows = -(-sum(map(len, self._columns)) // len(self._columns))
        waiting = [step for column in self._columns for step in column]
        surplus = [step for column in self._columns for step in list(column)[rows:]]
        fillers = map(self._as_last, itertools.chain(surplus, itertools.cycle(waiting)))
        for number, column in enumerate(self._columns if rows else ()):
            kept = list(column)[:rows]
            kept[-1:] = map(self._as_last, kept[-1:])
            self._columns[number] = deque([*kept, *itertools.islice(fillers, rows - len(kept))])
        self._lengths = [(0, column) for column in range(len(self._columns))]
        self._write_whole_rows()

    def _sort_rows(self) -> None:
        rows, self._rows = self._rows, []
        if not rows:
            return
        rollout = self._rollout
        streams, starts = rollout.streams.T.tolist(), rollout.by_step(rollout.raw.episode_starts()).T.tolist()
        for column in range(rollout.columns):
            for (row, cut), replica, starts_episode in zip(rows, streams[column], starts[column], strict=False):
                if starts_episode:
                    self._close_run(replica)
                run = self._runs[replica]
                run.append(_Step._make([*(take(part, column) for part in row), column in cut]))
                if self._reads_steps_alone or run[-1].done or len(run) >= self._longest_run:
                    self._close_run(replica)
            if len(rows) < rollout.steps:
                # Training was stopped, and the rest of the column never came.
                self._close_run(streams[column][len(rows) - 1])

    def _close_run(self, replica: int) -> None:
        if run := self._runs.pop(replica, None):
            run[-1] = self._as_last(run[-1])
            copies, self._owed[replica] = divmod(self._owed[replica] + self._copies[replica % len(self._copies)], 1)
            for _ in range(int(copies)):
                length, column = self._lengths[0]
                heapq.heapreplace(self._lengths, (length + len(run), column))
                self._columns[column] += run

    def _as_last(self, step: _Step) -> _Step:
        """For a step that the next one in its column does not follow from."""
        if step.done or self._reads_steps_alone:
            return step
        return step._replace(done=True, info=step.info | {"TimeLimit.truncated": True}, is_cut=True)

    def _write_whole_rows(self) -> None:
        while all(self._columns):
            *arrays, infos, cuts = zip(*(column.popleft() for column in self._columns), strict=True)
            stacked = (each(lambda *parts: np.array(parts), *steps) for steps in arrays)
            self._write(Transitions(*stacked, infos=list(infos)), np.flatnonzero(cuts).tolist())
