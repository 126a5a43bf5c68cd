"""Streams that never stand still: they share one allowance of steps, and go on between the learner's calls."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from ...envs.errors import GymwireError
from ...envs.loop import wait
from ..worlds.replica import OutOfPatience, Vacant
from .endless_streams import EndlessStreams
from .fragments import Fragment, FragmentRequest
from .jobs import JobsInTurn, OverlappedJobs, ReplicaJob
from .scheduler import Scheduler, TimeSpent


class Order(NamedTuple):
    """What the learner tells all workers in one round."""

    # None if the last one still holds. Its `steps` are only those after which a stream draws new noise.
    request: FragmentRequest | None
    # The number that marks the steps that the request's weights choose.
    version: int
    # How long to go on collecting before the delivery.
    wait_s: float


class Delivery(NamedTuple):
    """All the steps that a worker has finished since its last delivery."""

    fragment: Fragment
    # The steps that have been sent and not yet answered.
    in_flight: int
    times: TimeSpent
    # What is wrong with one of the worker's replicas, if all of them have run out of patience.
    exhaustion: GymwireError | None = None


class FreeCollector:
    """The maker of a worker's fragments with `pace=free`. Use it `among_jobs` only."""

    def __init__(self, streams: EndlessStreams, scheduler: Scheduler) -> None:
        self._streams, self._replicas, self._scheduler = streams, streams.replicas, scheduler
        self._jobs = scheduler.new_jobs(self._act)
        # The steps that have been begun and not delivered, and how many may be.
        self._begun = self._allowance = 0
        # The rows that evaluation has, and those whose connection is being listened to.
        self._lent, self._confirming = set[int](), set[int]()
        self._disturbed: set[int] = set()
        # The rows that have run out of patience and made no step since. Each trade lets them try again.
        self._exhausted: dict[int, GymwireError] = {}
        self._clocks = self._read_clocks()

    def trade(self, order: Order, allowance: int) -> Delivery:
        """Begin steps until `allowance` of them are undelivered. Whatever this delivers counts against it for good."""
        jobs, streams, rows = self._jobs, self._streams, range(len(self._replicas))
        if order.request:
            streams.follow(order.request, order.version)
        self._start(rows)
        self._allowance = allowance
        self._limit_jobs()
        jobs.go_on(order.wait_s)
        if jobs.failure:
            raise jobs.failure

        self._exhausted = {row: error for row, error in self._exhausted.items() if not streams.has_steps(row)}
        fragment = streams.hand_over()
        self._begun = streams.count_in_flight()
        self._allowance -= len(fragment)
        before, self._clocks = self._clocks, self._read_clocks()
        spent = (now - then for now, then in zip(self._clocks, before, strict=True))
        exhaustion = self._exhausted[0] if len(self._exhausted) == len(rows) else None
        return Delivery(fragment, self._begun, TimeSpent.of(*spent), exhaustion)

    def work_until(self, is_called: Callable[[], bool]) -> None:
        """Between two calls. Overlapped jobs need no such telling."""
        if isinstance(self._jobs, JobsInTurn):
            self._jobs.work_until(is_called)

    def pause(self, rows: Collection[int], ends_episodes: bool) -> None:
        """Wait until these replicas are between two steps. They stay so until the next trade.

        `ends_episodes` if somebody else is going to step them, so that the streams cannot go on from there.
        """
        self._jobs.stop(rows)
        self._disturbed.update(rows if ends_episodes else ())

    def confirm_pairing(self) -> None:
        """Each stream falls silent once, and goes on without waiting for the others."""

        def confirm(row: int) -> None:
            self._confirm(row, self._replicas[row].is_seen_in_step)
            self._start([row])

        # A real-time world's frames answer no request.
        if not self._streams.never_waits:
            self._scheduler.map(confirm, range(len(self._replicas)))

    @contextlib.contextmanager
    def lending(self, row: int) -> Iterator[None]:
        """Meanwhile the row's stream does not use its replica."""
        self._confirm(row)
        self._lent.add(row)
        try:
            yield
        finally:
            self._lent.remove(row)
            if self._streams.never_waits and self._jobs.allowance:
                self._start([row])

    def end(self, is_gentle: bool) -> None:
        """A replica that does not answer soon, or at once unless it `is_gentle`, loses its episode."""
        if is_gentle:
            self._jobs.drain()
        self._jobs.cancel()

    def _start(self, rows: Collection[int]) -> None:
        # A new worker has no weights until the learner has noticed it.
        if self._streams.version is None or self._jobs.failure:
            return
        for row in rows:
            if not (row in self._jobs or row in self._lent or row in self._confirming):
                if row in self._disturbed:
                    self._disturbed.remove(row)
                    self._replicas[row].abandon()
                self._jobs.start(row, self._job(row))

    def _job(self, row: int) -> ReplicaJob:
        replica = self._replicas[row]
        try:
            with replica.impatient():
                yield from self._streams.job(row)
        except asyncio.CancelledError:
            replica.close()
            raise
        except Vacant:
            # The next trade lets it look for a client again.
            self._exhausted.pop(row, None)
        except OutOfPatience as error:
            # Where envs take turns, each new try would hold up the others.
            if not self._scheduler.overlapped:
                raise
            self._exhausted[row] = self._scheduler.supervisor.blame(row, error)

    def _act(self, rows: list[int]) -> None:
        self._begun += self._streams.act(rows, max(self._allowance - self._begun, 0))
        self._limit_jobs()

    def _limit_jobs(self) -> None:
        self._jobs.allowance = sys.maxsize if self._streams.never_waits else max(self._allowance - self._begun, 0)

    def _confirm(self, row: int, give_up: Callable[[], bool] | None = None) -> None:
        while row in self._confirming:
            wait(asyncio.sleep(OverlappedJobs.LOOK_S))
        if row in self._lent:
            return
        self._confirming.add(row)
        try:
            self._jobs.stop([row], give_up)
            if row not in self._jobs:
                self._replicas[row].confirm_pairing()
        finally:
            self._confirming.remove(row)

    def _read_clocks(self) -> tuple[float, float, float]:
        return time.perf_counter(), self._jobs.busy_s(), self._jobs.inference_s
