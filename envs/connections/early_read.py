"""Asking a user's connection whether a frame is waiting, when all that it offers is `read`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from ..errors import FAULTS
from ..messages import Frame

_HANDS_TO_A_THREAD = {"to_thread", "run_in_executor", "wrap_future"}


class EarlyRead:
    """A connection's `read`, which can be called ahead of time. What that call gets goes to the next real one."""

    def __init__(self, read: Callable[[], Awaitable[Frame]]) -> None:
        self._read = read
        self._task: asyncio.Task[list[Frame]] | None = None
        # Whether an early call has found the connection broken.
        self.has_failed = False

    async def wait(self, timeout_s: float) -> None:
        """Read for this long."""
        task = self._task = self._task or asyncio.create_task(self._attempt())
        await asyncio.wait([task], timeout=timeout_s)
        # It may hold a lock, or wait for the answer to the last request. But a thread would read on, and lose a reply.
        if not task.done() and not _waits_for_a_thread(task.get_coro()):
            task.cancel()
            await asyncio.wait([task], timeout=timeout_s)
        if task.done() and not self.frames():
            self._task = None

    def frames(self) -> list[Frame]:
        """The frame that an early call has got, if there is one."""
        task = self._task
        return task.result() if task and task.done() and not task.cancelled() else []

    async def read(self) -> Frame:
        if self._task:
            task, self._task = self._task, None
            if frames := await task:
                return frames[0]
        return await self._read()

    def cancel(self) -> None:
        task, self._task = self._task, None
        if task:
            task.cancel()

    async def _attempt(self) -> list[Frame]:
        try:
            return [await self._read()]
        except Exception as error:
            # Or its own timeout, or an empty list. A real failure shows again at the next `read`.
            self.has_failed = isinstance(error, FAULTS) and not isinstance(error, TimeoutError)
            return []


def _waits_for_a_thread(coroutine: Any) -> bool:
    code = getattr(coroutine, "cr_code", None)
    return bool(code) and (not _HANDS_TO_A_THREAD.isdisjoint(code.co_names) or _waits_for_a_thread(coroutine.cr_await))
