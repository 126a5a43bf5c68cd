"""Blocking code, moved off the event loop."""

import asyncio
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium

from .errors import FAULTS, ConnectionFault, GymwireError, as_fault
from .loop import wait

T = TypeVar("T")


class DaemonThread:
    """Runs calls in order on one thread. Unlike an executor's, a stuck call does not keep the process alive."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="gymwire-blocking", daemon=True).start()

    def call(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def settle(setter: Callable[[Any], None], outcome: Any) -> None:
            if not future.done():
                setter(outcome)

        def run() -> None:
            try:
                loop.call_soon_threadsafe(settle, future.set_result, function(*args))
            except Exception as error:
                loop.call_soon_threadsafe(settle, future.set_exception, error)
            except SystemExit as stop:
                loop.call_soon_threadsafe(settle, future.set_exception, GymwireError(f"The env called {stop!r}."))

        self._calls.put(run)
        return future

    def stop(self) -> None:
        """End the thread after the calls that are already queued."""
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()


class Threaded(gymnasium.Wrapper):
    """An env that blocks on its own sockets, built and run on its own thread under a deadline."""

    def __init__(self, build: Callable[[], gymnasium.Env], timeout_s: float) -> None:
        self._thread = DaemonThread()
        self._timeout_s = timeout_s
        self._stuck = False
        try:
            super().__init__(self.run(build))
        except BaseException as error:
            self._thread.stop()
            if isinstance(error, ConnectionFault):
                error.kind = "unreachable"
            raise

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.run(functools.partial(self.env.reset, seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self.run(self.env.step, action)

    def render(self) -> Any:
        return self.run(self.env.render)

    def close(self) -> None:
        if self._stuck:
            # A stuck call holds the env's own thread. Closing from another one is what ends that call.
            self._thread.stop()
            self._thread, self._timeout_s = DaemonThread(), min(self._timeout_s, 1)
        try:
            self.run(self.env.close)
        finally:
            self._thread.stop()

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Any call, on the env's thread and under its deadline."""

        async def guarded() -> T:
            call, self._stuck = self._thread.call(function, *args), True
            try:
                async with asyncio.timeout(self._timeout_s):
                    return await call
            finally:
                self._stuck = call.cancelled()

        try:
            return wait(guarded())
        except FAULTS as error:
            raise as_fault(error, self._timeout_s) from None
