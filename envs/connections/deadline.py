"""A deadline that is set anew at every step, and almost never reached."""

import asyncio
import math
import time
from typing import Any, Self


class RecurringDeadline:
    """A context that ends an exchange with `TimeoutError`, as `asyncio.timeout` does, for one exchange after another.

    A timer for each exchange would cost a tenth of a step. The one timer here looks whether the exchange that is
    under way is overdue, and otherwise sleeps until it could be.
    """

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._due_at = self._looks_at = math.inf
        self._has_expired = False

    def after(self, timeout_s: float) -> Self:
        """The context for the next exchange."""
        self._due_at = time.monotonic() + timeout_s
        return self

    def __enter__(self) -> None:
        self._task, self._has_expired = asyncio.current_task(), False
        if self._due_at < self._looks_at:
            self._set_timer()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        task, self._task = self._task, None
        # If somebody else has cancelled the task too, their cancellation stands.
        if self._has_expired and task and not task.uncancel() and isinstance(error, asyncio.CancelledError):
            raise TimeoutError from error

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._looks_at = self._due_at
        self._timer = asyncio.get_running_loop().call_later(self._due_at - time.monotonic(), self._look)

    def _look(self) -> None:
        self._timer, self._looks_at = None, math.inf
        if self._task and time.monotonic() < self._due_at:
            self._set_timer()
        elif self._task:
            self._has_expired = self._task.cancel()
