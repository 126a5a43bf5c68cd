"""Jobs that are under way, one for each replica. Those that are ready are answered with one batched policy call.

A job is plain synchronous code in a generator, which yields when its row needs an action.
"""

import asyncio
import itertools
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass

from ...envs.errors import GymwireError
from ...envs.loop import wait
from ...envs.portal import await_here, with_portal
from ..tracebacks import describe_bug

ReplicaJob = Generator[None]
Act = Callable[[list[int]], object]

# When the jobs are stopped, a request that is under way gets this long, so that its connection can still be checked.
DRAIN_S = 5
CHECK_EVERY_S = 0.25


@dataclass
class Supervisor:
    """What a worker's jobs report to. `beats` grows for as long as they give control back, and `check` may raise."""

    first_index: int
    check: Callable[[], None]
    beats: int = 0

    def blame(self, row: int, error: BaseException) -> GymwireError:
        where = f"Replica {self.first_index + row}"
        if isinstance(error, GymwireError):
            return type(error)(f"{where}: {error}")
        return GymwireError(f"{where} failed with {describe_bug(error)}")


class Jobs(ABC):
    """Jobs by row. Those that need an action stand in line, and get one while the allowance lasts."""

    def __init__(self, act: Act, supervisor: Supervisor) -> None:
        self._act, self._supervisor = act, supervisor
        self.inference_s = 0.0
        # How many more actions may be given.
        self.allowance = sys.maxsize
        # The first error of a job. No action is given after it.
        self.failure: GymwireError | None = None

    @abstractmethod
    def __contains__(self, row: int) -> bool: ...

    @abstractmethod
    def rows(self) -> list[int]: ...

    @abstractmethod
    def start(self, row: int, job: ReplicaJob) -> None: ...

    @abstractmethod
    def stop(self, rows: Collection[int], give_up: Callable[[], bool] | None = None) -> None:
        """End these jobs where they next need an action, and wait for that.

        Once `give_up` says so, the rest go on. Without it, only the supervisor's check ends the wait.
        """

    @abstractmethod
    def cancel(self) -> None:
        """End all jobs, wherever they are."""

    @abstractmethod
    def go_on(self, seconds: float) -> None:
        """Let the jobs work for this long. It may end earlier if they have nothing more to do."""

    @abstractmethod
    def finish(self) -> None:
        """Let the jobs work until all have ended, or one has failed."""

    def drain(self, timeout_s: float = DRAIN_S) -> None:
        """End all jobs. A request that is under way gets this long."""
        deadline = time.monotonic() + timeout_s
        self.stop(self.rows(), lambda: time.monotonic() >= deadline)
        self.cancel()

    @abstractmethod
    def busy_s(self) -> float:
        """A clock that runs while the jobs compute."""

    def _answer(self, rows: list[int]) -> None:
        self.allowance -= len(rows)
        start = time.perf_counter()
        self._act(rows)
        self.inference_s += time.perf_counter() - start


class JobsInTurn(Jobs):
    """Jobs whose envs never wait, and so have no use for an event loop. They work only while they are told to."""

    def __init__(self, act: Act, supervisor: Supervisor) -> None:
        super().__init__(act, supervisor)
        self._jobs: dict[int, ReplicaJob] = {}
        self._line, self._answered = list[int](), list[int]()
        self._busy_s = 0.0

    def __contains__(self, row: int) -> bool:
        return row in self._jobs

    def start(self, row: int, job: ReplicaJob) -> None:
        self._jobs[row] = job
        self._answered.append(row)

    def stop(self, rows: Collection[int], give_up: Callable[[], bool] | None = None) -> None:
        for row in self._jobs.keys() & rows:
            self._jobs.pop(row).close()
        self._line, self._answered = ([row for row in each if row in self] for each in (self._line, self._answered))

    def cancel(self) -> None:
        self.stop(self.rows())

    def go_on(self, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        if seconds:
            self.work_until(lambda: time.perf_counter() >= deadline)

    def finish(self) -> None:
        try:
            self.work_until(self._supervisor.check)
        finally:
            self.cancel()

    def busy_s(self) -> float:
        return self._busy_s

    def rows(self) -> list[int]:
        return list(self._jobs)

    def work_until(self, is_over: Callable[[], bool | None]) -> None:
        """Round after round, or until no job can go on."""
        start = time.perf_counter()
        while not self.failure:
            self._step_answered()
            rows = self._line[: self.allowance]
            if self.failure or not rows or is_over():
                break
            del self._line[: len(rows)]
            self._answered = rows
            try:
                self._answer(rows)
            except Exception as error:
                self.failure = self._supervisor.blame(rows[0], error)
        self._busy_s += time.perf_counter() - start

    def _step_answered(self) -> None:
        jobs, line, supervisor = self._jobs, self._line, self._supervisor
        rows, self._answered = self._answered, []
        for row in rows:
            supervisor.beats += 1
            try:
                next(jobs[row])
                line.append(row)
            except StopIteration:
                del jobs[row]
            except (Exception, SystemExit) as error:
                self.failure = supervisor.blame(row, error)
                return


class OverlappedJobs(Jobs):
    """Jobs that each go at their own pace, in a task on the event loop. Only code on that loop may call the methods."""

    # How often a wait for jobs looks whether it should go on.
    LOOK_S = 0.02

    def __init__(self, act: Act, supervisor: Supervisor) -> None:
        super().__init__(act, supervisor)
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        # Each is told whether it has been given an action, or should end.
        self._line: dict[int, asyncio.Future[bool]] = {}
        self._stopping: set[int] = set()
        self._is_serving_due = False
        self._ended: asyncio.Future[None] | None = None

    def __contains__(self, row: int) -> bool:
        return row in self._tasks

    def start(self, row: int, job: ReplicaJob) -> None:
        self._tasks[row] = self._loop.create_task(with_portal(self._work, row, job))

    def stop(self, rows: Collection[int], give_up: Callable[[], bool] | None = None) -> None:
        self._stopping.update(rows)
        for row in self._line.keys() & rows:
            self._line.pop(row).set_result(False)
        try:
            while tasks := [self._tasks[row] for row in rows if row in self]:
                _, pending = wait(asyncio.wait(tasks, timeout=self.LOOK_S))
                self._supervisor.beats += 1
                if not give_up:
                    self._supervisor.check()
                elif pending and give_up():
                    break
        finally:
            self._stopping.difference_update(rows)

    def cancel(self) -> None:
        tasks, self.allowance = list(self._tasks.values()), 0
        self._line.clear()
        for task in tasks:
            task.cancel()
        if tasks:
            wait(asyncio.wait(tasks, timeout=1))

    def go_on(self, seconds: float) -> None:
        self._serve()
        if seconds and not self.failure:
            self._ended = self._loop.create_future()
            wait(asyncio.wait([self._ended], timeout=seconds))
        self._supervisor.beats += 1

    def finish(self) -> None:
        drain_s = DRAIN_S
        try:
            while self._tasks and not self.failure:
                self.go_on(CHECK_EVERY_S)
                if not self.failure:
                    self._supervisor.check()
        except asyncio.CancelledError:
            drain_s = 0
            raise
        finally:
            self.drain(drain_s)

    def busy_s(self) -> float:
        return time.thread_time()

    def rows(self) -> list[int]:
        return list(self._tasks)

    def _work(self, row: int, job: ReplicaJob) -> None:
        loop, line = self._loop, self._line
        try:
            for _ in job:
                if row in self._stopping:
                    return
                if not self._is_serving_due:
                    self._is_serving_due = True
                    loop.call_soon(self._serve)
                turn = line[row] = loop.create_future()
                if not await_here(turn):
                    return
        except (Exception, SystemExit) as error:
            self.failure = self.failure or self._supervisor.blame(row, error)
        finally:
            job.close()
            del self._tasks[row]
            if self._ended and not self._ended.done() and (self.failure or not self._tasks):
                self._ended.set_result(None)

    def _serve(self) -> None:
        self._is_serving_due = False
        if self.failure or not (rows := list(itertools.islice(self._line, self.allowance))):
            return
        turns = list(map(self._line.pop, rows))
        try:
            self._answer(rows)
        except Exception as error:
            for turn in turns:
                turn.set_exception(error)
        else:
            for turn in turns:
                turn.set_result(True)
