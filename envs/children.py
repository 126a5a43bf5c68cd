"""Child processes that cannot outlive their owner."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from .errors import GymwireError

GRACE_S = 2

# The watcher shares the child's process group and blocks on a pipe from the owner. However the owner
# dies, the pipe closes and the whole group goes, grandchildren too. The command is passed as
# arguments, so the shell never interprets it.
_WATCHED = f"""
(trap '' TERM; read _ <"/dev/fd/$1"; kill -TERM 0; sleep {GRACE_S}; kill -KILL 0) >/dev/null 2>&1 &
shift
exec "$@"
"""


def split_command(command: str | Sequence[Any]) -> list[str]:
    """A command's words. `python` means the interpreter that is running now."""
    try:
        words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    except ValueError as error:
        raise GymwireError(f"Cannot split the command {command!r} into words: {error}.") from None
    if not words:
        raise GymwireError("The command to start is empty.")
    return [sys.executable, *words[1:]] if words[0] == "python" else words


class Child:
    """A program that ends with this process, and takes its own children with it."""

    def __init__(self, command: str | Sequence[Any], **streams: Any) -> None:
        words = split_command(command)
        if not shutil.which(words[0]):
            raise GymwireError(f"Cannot start {words[0]!r}: there is no such program, or it is not executable.")
        watched, self._lifeline = os.pipe()
        self._deadline: float | None = None
        try:
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHED, "gymwire-watcher", str(watched), *words],
                pass_fds=[watched],
                start_new_session=True,
                env={**os.environ, "PYTHONUNBUFFERED": "1"},
                **streams,
            )
        finally:
            os.close(watched)
        # It would keep the scheduling policy of the thread that has started it, which may be the event loop's.
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setscheduler(self.process.pid, os.sched_getscheduler(os.getpid()), os.sched_getparam(os.getpid()))

    def terminate(self) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + GRACE_S
            self._signal(signal.SIGTERM)

    def stop(self) -> None:
        """Ask the child to end, then kill all that is left of its group. Call it once."""
        self.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max((self._deadline or 0) - time.monotonic(), 0))
        self._signal(signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_S)
        os.close(self._lifeline)

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)
