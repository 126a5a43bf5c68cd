"""What the commands print."""

import datetime
import errno
import shlex
import sys
import time
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from ...envs.errors import ConnectionFault, GymwireError
from ...envs.scrubbing import printable

LINE_EVERY_S = 5
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.ENAMETOOLONG)


def say(text: str, error: bool = False) -> None:
    print(printable(text), file=sys.stderr if error else sys.stdout, flush=True)


def report_failure(error: BaseException) -> None:
    """A mistake that explains itself gets no traceback."""
    if isinstance(error, KeyboardInterrupt):
        say("Interrupted.", error=True)
    elif isinstance(error, GymwireError | ConnectionFault) or (
        isinstance(error, OSError) and error.errno in _DISK_ERRORS
    ):
        say(f"Error: {error}", error=True)
    else:
        say("".join(traceback.format_exception(error)).rstrip(), error=True)


def command_line(command: str, *arguments: str) -> str:
    """How to run another command, in the style in which this one was started."""
    started = Path(sys.argv[0])
    launcher = started.with_name("run.py" if command == "train" else f"{command}.py")
    by_launcher = started.name in ("run.py", "evaluate.py", "submit.py") and launcher.exists()
    program = ["python", str(launcher)] if by_launcher else ["gymwire", command]
    return shlex.join([*program, *arguments])


def show_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*headings, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    # Wide enough that a path is never cut or wrapped.
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)


def show_summary(summary: dict[str, Any]) -> None:
    seconds = dict(summary["seconds"])
    total = seconds.pop("total")
    shares = ", ".join(f"{part} {value / total:.0%}" for part, value in seconds.items() if value)
    say(f"Trained {summary['steps']:,} steps in {total:,.1f} s ({summary['steps_per_second']:,.0f} steps/s): {shares}")
    if summary["faults"]:
        places = ", ".join(f"{place} ({count:,})" for place, count in list(summary["faults_by_replica"].items())[:3])
        say(f"Faults: {_counts(summary['faults'])}. Most at {places}. faults.csv lists them.")


def _counts(faults: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in faults.items())


class ProgressDisplay:
    """A bar on a terminal, and a plain line every few seconds anywhere else."""

    def __init__(self, done: int, total: int) -> None:
        self._total, self._first, self._started = total, done, time.monotonic()
        self._next = 0.0
        self._bar = None
        if sys.stdout.isatty():
            columns = BarColumn(20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, auto_refresh=False, console=Console(soft_wrap=True))
            self._task = self._bar.add_task("starting", total=total, completed=done)
            self._bar.start()

    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def show(self, steps: int, mean_reward: float | None, faults: dict[str, int]) -> None:
        now = time.monotonic()
        self._next = now + (0.25 if self._bar else LINE_EVERY_S)
        speed = (steps - self._first) / (now - self._started)
        left = datetime.timedelta(seconds=round(max(self._total - steps, 0) / speed)) if speed else "?"
        parts = [f"{steps:,}/{self._total:,} steps", f"{speed:,.0f} steps/s"]
        parts += [f"mean reward {'?' if mean_reward is None else format(mean_reward, ',.4g')}", f"{left} left"]
        if faults:
            parts.append(f"faults: {_counts(faults)}")
        if self._bar:
            self._bar.update(self._task, completed=steps, description=" | ".join(parts), refresh=True)
        else:
            say(" | ".join(parts))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
