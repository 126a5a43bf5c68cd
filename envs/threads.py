"""Blocking code, moved off the event loop."""

import asyncio
import queue
import threading
from collections.abc import Callable
from typing import Any

from .errors import GymwireError


class DaemonThread:
    """A thread that runs calls in order. Unlike an executor's, a stuck call does not keep the process alive."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="gymwire-blocking", daemon=True).start()

    def call[T](self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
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
