"""Running a worker's jobs in the way that suits its envs."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ...envs.loop import wait
from ...envs.portal import has_portal, with_portal
from .jobs import Act, Jobs, JobsInTurn, OverlappedJobs, ReplicaJob, Supervisor


class TimeSpent(NamedTuple):
    """Where a worker's time went, in seconds."""

    waiting: float
    envs: float
    inference: float

    @staticmethod
    def of(elapsed_s: float, busy_s: float, inference_s: float) -> TimeSpent:
        busy_s = max(min(busy_s, elapsed_s), inference_s)
        return TimeSpent(max(elapsed_s - busy_s, 0), busy_s - inference_s, inference_s)

    @staticmethod
    def mean(times: Iterable[TimeSpent]) -> TimeSpent:
        return TimeSpent(*(sum(part) / len(part) for part in zip(*times, strict=True)))


class Scheduler:
    """The runner of a worker's jobs: `overlapped` on the event loop, or else in turn."""

    def __init__(self, overlapped: bool, supervisor: Supervisor) -> None:
        self.overlapped, self.supervisor = overlapped, supervisor

    def run(self, jobs: Mapping[int, ReplicaJob], act: Act = lambda _: None) -> TimeSpent:
        """Until all have ended."""
        return self.among_jobs(self._run, jobs, act)

    def map(self, function: Callable[[int], Any], rows: Iterable[int]) -> list[Any]:
        """`function(row)` for each row, overlapped like any jobs."""
        results = dict.fromkeys(rows)

        def job(row: int) -> ReplicaJob:
            results[row] = function(row)
            yield from ()

        self.run({row: job(row) for row in results})
        return list(results.values())

    def among_jobs[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call it where the jobs run, so that none of them goes on except while it waits."""
        if self.overlapped and not has_portal():
            return wait(with_portal(function, *arguments))
        return function(*arguments)

    def new_jobs(self, act: Act) -> Jobs:
        """Call it, and their methods, `among_jobs`."""
        return (OverlappedJobs if self.overlapped else JobsInTurn)(act, self.supervisor)

    def _run(self, by_row: Mapping[int, ReplicaJob], act: Act) -> TimeSpent:
        jobs = self.new_jobs(act)
        start, busy_s = time.perf_counter(), jobs.busy_s()
        for row, job in by_row.items():
            jobs.start(row, job)
        jobs.finish()
        if jobs.failure:
            raise jobs.failure
        return TimeSpent.of(time.perf_counter() - start, jobs.busy_s() - busy_s, jobs.inference_s)
