"""What happens to a job from outside: faults, simulator output and signals."""

import contextlib
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..envs.scrubbing import escape_controls, printable
from ..workers.replica import Fault
from ..workers.worker import News
from .display import say

# Each kind of fault is printed at most this often. All are counted.
QUIET_S = 60


class Stopped(BaseException):
    """A signal asked the command to end."""

    def __init__(self, number: int) -> None:
        self.number = number


class Watch:
    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self.by_kind: Counter[str] = Counter()
        self.by_place: Counter[str] = Counter()
        self.has_reward = False
        # Those that came before there was a log to write them to.
        self.early: list[Fault] = []
        self.on_fault: Callable[[Fault], None] = self.early.append
        self._printed: dict[str, float] = {}
        self._signal: int | None = None
        self._has_raised = False

    def listen(self, news: News) -> None:
        self.has_reward = self.has_reward or news.has_reward
        if self._folder:
            for name, text in news.output.items():
                (self._folder / "simulators").mkdir(exist_ok=True)
                with (self._folder / "simulators" / f"{name}.log").open("a", encoding="utf-8") as file:
                    file.write(printable(text))
        for number, place in news.moved.items():
            say(f"Worker {number} is now on {place}", error=True)
        for fault in news.faults:
            fault = fault._replace(kind=escape_controls(fault.kind), message=printable(fault.message))
            self.by_kind[fault.kind] += 1
            self.by_place[fault.where] += 1
            self.on_fault(fault)
            if time.monotonic() >= self._printed.get(fault.kind, 0):
                self._printed[fault.kind] = time.monotonic() + QUIET_S
                so_far = f" ({count:,} so far)" if (count := self.by_kind[fault.kind]) > 1 else ""
                say(f"Fault ({fault.kind}) at {fault.where}: {fault.message}{so_far}", error=True)

    def check(self) -> None:
        """Raises once, so that the workers can still be called while the job ends."""
        if self._signal and not self._has_raised:
            self._has_raised = True
            raise Stopped(self._signal)

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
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
