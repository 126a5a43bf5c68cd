"""A deadline that is set anew at every step, and almost never reached."""

import asyncio
import time
from typing import Any


class RecurringDeadline:
    """A context that ends an exchange with `TimeoutError`, as `asyncio.timeout` does, for one exchange after another.

    A timer for each exchange would cost a tenth of a step. The one timer here looks whether the exchange that is
    under way is overdue, and otherwise sleeps until it could be.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._task: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._started_at, self._has_expired = 0.0, False

    def __enter__(self) -> None:
        self._task, self._started_at, self._has_expired = asyncio.current_task(), time.monotonic(), False
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(self._timeout_s, self._look)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        task, self._task = self._task, None
        # If somebody else has cancelled the task too, their cancellation stands.
        if self._has_expired and task and not task.uncancel() and isinstance(error, asyncio.CancelledError):
            raise TimeoutError from error

    def _look(self) -> None:
        self._timer, remaining_s = None, self._started_at + self._timeout_s - time.monotonic()
        if self._task and remaining_s > 0:
            self._timer = asyncio.get_running_loop().call_later(remaining_s, self._look)
        elif self._task:
            self._has_expired = self._task.cancel()
