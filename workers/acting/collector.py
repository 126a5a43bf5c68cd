"""Collecting a fragment with equally many steps from each of a worker's replicas."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from ..worlds.replica import Replica
from .actor import Actor
from .endless_streams import CrowdStreams
from .fragments import Fragment, FragmentRequest
from .jobs import ReplicaJob
from .scheduler import Scheduler, TimeSpent
from .segment_writer import SegmentWriter, hand_over, mark_behaviour
from .step_table import StepTable
from .stream import stream


class Collected(NamedTuple):
    """A fragment, where the worker's time went, and how long each replica took for its steps."""

    fragment: Fragment
    times: TimeSpent
    replica_seconds: list[float]


class Collector:
    """The maker of a worker's fragments, with one stream for each replica. They stand still between two fragments."""

    def __init__(self, replicas: Sequence[Replica], scheduler: Scheduler, actor: Actor) -> None:
        self._replicas = replicas
        self.actor, self._scheduler, self._table = actor, scheduler, StepTable(actor.plan)
        self._writers = [SegmentWriter(replica, row, self._table) for row, replica in enumerate(replicas)]

    def collect(self, request: FragmentRequest) -> Collected:
        actor, jobs, start = self.actor, {}, time.perf_counter()
        actor.load(request.weights)
        for writer in self._writers:
            writer.follow(actor, request)
            jobs[writer.row] = stream(self._replicas[writer.row], actor, writer.row, writer)
        times = self._scheduler.run(jobs, self._act_and_mark if actor.plan.with_values else actor.act)
        seconds = [writer.finished_at - start for writer in self._writers]
        fragment = hand_over(self._writers, self._table, actor, self._replicas[0].spec.replicas, actor.plan.with_values)
        return Collected(fragment, times, seconds)

    def _act_and_mark(self, rows: list[int]) -> None:
        self.actor.act(rows)
        mark_behaviour(self._writers, rows, self._table, self.actor, version=0)


def collect_quota(streams: CrowdStreams, scheduler: Scheduler, quota: int) -> Collected:
    """The same for crowds: each takes whole turns until its agents have made this many steps between them."""
    start, seconds = time.perf_counter(), [0.0] * len(streams.crowds)

    def job(row: int) -> ReplicaJob:
        crowd = streams.crowds[row]
        goal = crowd.steps + quota
        yield from streams.job(row, lambda: crowd.steps < goal)
        seconds[row] = time.perf_counter() - start

    times = scheduler.run({row: job(row) for row in range(len(seconds))}, streams.act)
    return Collected(streams.hand_over(), times, seconds)
