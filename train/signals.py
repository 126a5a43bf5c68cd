"""Ending a job on a signal, at a point where it can be saved whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Stopped(BaseException):
    """A signal asked the command to end."""

    def __init__(self, number: int) -> None:
        self.number = number


class StopSignals:
    """SIGINT, SIGTERM and SIGHUP, held back until the job asks for them."""

    def __init__(self) -> None:
        self._signal: int | None = None
        self._has_raised = False

    def check(self) -> None:
        """Raises once, so that the workers can still be called while the job ends."""
        if self._signal and not self._has_raised:
            self._has_raised = True
            raise Stopped(self._signal)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """The first signal waits for the next `check`, where the job can be saved whole. A second one does not wait."""

        def note(number: int, _: Any) -> None:
            if self._signal and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        numbers = (
            (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            if threading.current_thread() is threading.main_thread()
            else ()
        )
        # `nohup` ignores SIGHUP on purpose.
        before = {
            n: signal.signal(n, note) for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN
        }
        try:
            yield
            self.check()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
