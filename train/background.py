"""Hooks whose work goes on beside training."""

import time
from collections.abc import Callable

from ..workers.pool import Meanwhile
from .loop import Hook
from .stopwatch import Stopwatch

# How often the workers are asked whether the work has ended.
ASK_EVERY_S = 0.1


class BackgroundHook(Hook):
    """One piece of work at a time. One that falls due meanwhile starts late, and the last is waited for.

    What the learner spends on it counts as the stopwatch's `part`.
    """

    def __init__(
        self, is_due: Callable[[], bool], work: Callable[[], Meanwhile[None]], stopwatch: Stopwatch, part: str
    ) -> None:
        self._is_due, self._work, self._stopwatch, self._part = is_due, work, stopwatch, part
        self._running: Meanwhile[None] | None = None
        self._ask_at = 0.0

    def before_collecting(self) -> None:
        if not self._running and self._is_due():
            self._running, self._ask_at = self._work(), 0.0
        if self._running and time.monotonic() >= self._ask_at:
            self._ask(self._running)

    def after_training(self) -> None:
        while self._running:
            time.sleep(max(self._ask_at - time.monotonic(), 0))
            self._ask(self._running)

    def close(self) -> None:
        if self._running:
            self._running.close()

    def _ask(self, running: Meanwhile[None]) -> None:
        try:
            with self._stopwatch.timing(self._part):
                next(running)
        except StopIteration:
            self._running = None
        self._ask_at = time.monotonic() + ASK_EVERY_S
