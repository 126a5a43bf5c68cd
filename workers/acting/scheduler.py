"""Running one job per replica, and answering those that are ready with one batched policy call.

A job is plain synchronous code in a generator, which yields when its row needs an action.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import greenback

from ...envs.errors import GymwireError
from ...envs.loop import wait
from ..tracebacks import describe_bug

ReplicaJob = Iterator[None]
Act = Callable[[Collection[int]], None]

# When the jobs are stopped, a request that is under way gets this long, so that its connection can still be checked.
DRAIN_S = 5


class TimeSpent(NamedTuple):
    """Where a worker's time went, in seconds."""

    waiting: float
    envs: float
    inference: float


class Scheduler:
    """The runner of a worker's jobs: `overlapped` on the event loop, or else in turn.

    `beats` grows for as long as the jobs give control back. Meanwhile `check` is called, and may raise.
    """

    def __init__(self, overlapped: bool, first_index: int, check: Callable[[], None]) -> None:
        self.beats = 0
        self.overlapped, self._first_index, self._check = overlapped, first_index, check

    def run(self, jobs: Mapping[int, ReplicaJob], act: Act = lambda _: None) -> TimeSpent:
        inference = 0.0

        def timed_act(rows: Collection[int]) -> None:
            nonlocal inference
            start = time.perf_counter()
            act(rows)
            inference += time.perf_counter() - start

        start = time.perf_counter()
        busy = wait(self._overlap(jobs, timed_act)) if self.overlapped else self._in_turn(jobs, timed_act)
        elapsed = time.perf_counter() - start
        busy = max(min(busy or elapsed, elapsed), inference)
        return TimeSpent(elapsed - busy, busy - inference, inference)

    def map(self, function: Callable[[int], Any], rows: Iterable[int]) -> list[Any]:
        """`function(row)` for each row, overlapped like any jobs."""
        results = dict.fromkeys(rows)

        def job(row: int) -> ReplicaJob:
            results[row] = function(row)
            yield from ()

        self.run({row: job(row) for row in results})
        return list(results.values())

    def _in_turn(self, jobs: Mapping[int, ReplicaJob], act: Act) -> None:
        """Envs that never wait have no use for an event loop."""
        ready = list(jobs)
        while True:
            rows, ready = ready, []
            for row in rows:
                self.beats += 1
                try:
                    next(jobs[row])
                    ready.append(row)
                except StopIteration:
                    pass
                except (Exception, SystemExit) as error:
                    raise self._blame(row, error) from None
            if not ready:
                return
            self._check()
            act(ready)

    async def _overlap(self, jobs: Mapping[int, ReplicaJob], act: Act) -> float:
        """Each job goes at its own pace in its own task. Returns the CPU time used."""
        loop, start = asyncio.get_running_loop(), time.thread_time()
        waiting: dict[int, asyncio.Future[None]] = {}
        is_stopping = False

        def serve() -> None:
            served = {row: turn for row, turn in waiting.items() if not turn.done()}
            waiting.clear()
            try:
                act(served)
            except Exception as error:
                for turn in served.values():
                    turn.set_exception(error)
            else:
                for turn in served.values():
                    turn.set_result(None)

        async def work(row: int) -> None:
            try:
                for _ in jobs[row]:
                    if is_stopping:
                        return
                    if not waiting:
                        loop.call_soon(serve)
                    turn = waiting[row] = loop.create_future()
                    await turn
            except (Exception, SystemExit) as error:
                raise self._blame(row, error) from None

        pending = tasks = {loop.create_task(greenback.with_portal_run(work, row)) for row in jobs}
        try:
            while pending:
                done, pending = await asyncio.wait(pending, timeout=0.25, return_when=asyncio.FIRST_EXCEPTION)
                self.beats += 1
                for task in done:
                    task.result()
                self._check()
        except BaseException as error:
            is_stopping = True
            for task in tasks:
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.wait(tasks, timeout=0 if isinstance(error, asyncio.CancelledError) else DRAIN_S)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)
            raise
        return time.thread_time() - start

    def _blame(self, row: int, error: BaseException) -> GymwireError:
        where = f"Replica {self._first_index + row}"
        if isinstance(error, GymwireError):
            return type(error)(f"{where}: {error}")
        return GymwireError(f"{where} failed with {describe_bug(error)}")
