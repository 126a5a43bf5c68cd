"""Looking for a client while the worker goes on with other things."""

import asyncio
from collections.abc import Callable

from ...envs.loop import wait
from ...envs.portal import await_here, with_portal

CANCEL_S = 2


class EarlyBegin:
    """A replica's wait for a client and its first frame, in a task of its own. Use it on the event loop only."""

    def __init__(self, begin: Callable[[], bool]) -> None:
        """`begin` returns whether it has found a client."""

        def attempt() -> bool | Exception:
            try:
                return begin()
            except Exception as error:
                return error

        self._task = asyncio.create_task(with_portal(attempt))

    def has_ended(self) -> bool:
        return self._task.done()

    def finish(self) -> bool:
        """Wait for it, and raise what it has raised. Returns whether it has begun an episode during this wait."""
        had_ended = self.has_ended()
        result = self._task.result() if had_ended else await_here(self._task)
        if isinstance(result, Exception):
            raise result
        return result and not had_ended

    def cancel(self) -> None:
        self._task.cancel()
        wait(asyncio.wait([self._task], timeout=CANCEL_S))
