"""What the commands print."""

import errno
import logging
import shlex
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ...envs.errors import ConnectionFault, GymwireError
from ...envs.scrubbing import printable

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.ENAMETOOLONG)


def say(text: str, error: bool = False) -> None:
    print(printable(text), file=sys.stderr if error else sys.stdout, flush=True)


class _Saying(logging.Handler):
    """The handler that prints what the rest of Gymwire logs, with warnings on stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), error=record.levelno >= logging.WARNING)


for _log in map(logging.getLogger, ("gymwire.train", "gymwire.envs")):
    _log.addHandler(_Saying())
    _log.setLevel(logging.INFO)
    _log.propagate = False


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
    show_punctuality(summary.get("real_time", {}))
    if summary["faults"]:
        places = ", ".join(f"{place} ({count:,})" for place, count in list(summary["faults_by_replica"].items())[:3])
        say(f"Faults: {counts_by_kind(summary['faults'])}. Most at {places}. faults.csv lists them.")


def show_punctuality(figures: dict[str, float]) -> None:
    if figures:
        say(
            f"Real time: {figures['missed_periods']:,} of {figures['periods']:,} periods passed without an action. "
            f"An action answered a frame that was {figures['frame_age_mean_ms']:,.1f} ms old on average, "
            f"and {figures['frame_age_max_ms']:,.1f} ms at most."
        )


def counts_by_kind(faults: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in faults.items())
