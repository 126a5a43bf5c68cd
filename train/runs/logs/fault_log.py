"""What the workers report while a job runs."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from ....envs.scrubbing import escape_controls, printable
from ....workers.worker import WorkerStatus
from ....workers.worlds.replica import Fault
from .punctuality import Punctuality

# Each kind of fault is printed at most this often. All are counted.
QUIET_S = 60

log = logging.getLogger(__name__)


class FaultLog:
    """The count of a job's faults. It shows each kind now and then, and keeps the simulators' output in `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self.by_kind: Counter[str] = Counter()
        self.by_place: Counter[str] = Counter()
        self.has_reward = self.has_stateful_mask = False
        self.punctuality = Punctuality()
        # Those that came before there was a log to write them to.
        self.early: list[Fault] = []
        self.on_fault: Callable[[Fault], None] = self.early.append
        self._printed: dict[str, float] = {}

    def listen(self, status: WorkerStatus) -> None:
        self.has_reward = self.has_reward or status.has_reward
        self.has_stateful_mask = self.has_stateful_mask or status.has_stateful_mask
        self.punctuality.add(status.timings)
        if self._folder:
            for name, text in status.output.items():
                (self._folder / "simulators").mkdir(exist_ok=True)
                with (self._folder / "simulators" / f"{name}.log").open("a", encoding="utf-8") as file:
                    file.write(printable(text))
        for number, place in status.moved.items():
            log.warning(f"Worker {number} is now on {place}")
        for fault in status.faults:
            fault = fault._replace(kind=escape_controls(fault.kind), message=printable(fault.message))
            self.by_kind[fault.kind] += 1
            self.by_place[fault.where] += 1
            self.on_fault(fault)
            if time.monotonic() >= self._printed.get(fault.kind, 0):
                self._printed[fault.kind] = time.monotonic() + QUIET_S
                so_far = f" ({count:,} so far)" if (count := self.by_kind[fault.kind]) > 1 else ""
                log.warning(f"Fault ({fault.kind}) at {fault.where}: {fault.message}{so_far}")
