"""The simulators that `env.launch` starts."""

import contextlib
import mmap
import os
import subprocess
import tempfile
import time
import weakref
from typing import Any

from ...envs.children import Child, split_command
from ...envs.recipe import fill
from .ports import PortReservation

# Output that the learner has taken is freed in pieces of this size.
PIECE_BYTES = 2**20
LAST_WORDS_BYTES = 2000


class Simulator:
    """One command, restarted on a new port if it dies or hangs. Its output is kept until the learner takes it."""

    def __init__(self, command: str | list[Any], index: int, name: str) -> None:
        self.name = name
        self._command, self._index = split_command(command), index
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._taken = self._freed = 0
        # Its last words are asked for after it has stopped.
        weakref.finalize(self, self._output.close)
        self._start()

    def _start(self) -> None:
        reservation = PortReservation()
        try:
            command = fill(self._command, self._index, reservation.port)
            self._child = Child(command, stdin=subprocess.DEVNULL, stdout=self._output, stderr=subprocess.STDOUT)
        except BaseException:
            reservation.release()
            raise
        self._reservation, self.port = reservation, reservation.port
        self.has_answered, self.started_at = False, time.monotonic()

    def exit_code(self) -> int | None:
        return self._child.process.poll()

    def restart(self) -> None:
        self._child.stop()
        # Replicas tell a restart by the port, so the old one is held until the new one is chosen.
        old = self._reservation
        self._start()
        old.release()

    def terminate(self) -> None:
        """Ask it to end, without waiting."""
        self._child.terminate()

    def stop(self) -> None:
        self._child.stop()
        self._reservation.release()

    def take_output(self) -> str:
        """The whole lines written since the last call, so that a secret is never split between two."""
        if self._size() < self._taken:
            # A shell's `> /dev/stderr` empties the file.
            self._taken = self._freed = 0
        data = self._read_from(self._taken)
        if self.exit_code() is None:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        self._taken += len(data)
        self._free_taken()
        return data.decode(errors="replace")

    def last_words(self) -> str:
        data = self._read_from(-LAST_WORDS_BYTES)
        # Half a line may hold half a secret, which nobody could recognise.
        text = (data.partition(b"\n")[2] if len(data) >= LAST_WORDS_BYTES else data).decode(errors="replace").strip()
        return f"Its output ends:\n{text}" if text else "It printed nothing."

    def _free_taken(self) -> None:
        """Makes a hole, since truncating would lose what is being written. The last piece stays for `last_words`."""
        size = (self._taken // PIECE_BYTES - 1) * PIECE_BYTES - self._freed
        if size > 0:
            with contextlib.suppress(OSError), mmap.mmap(self._output.fileno(), size, offset=self._freed) as taken:
                taken.madvise(mmap.MADV_REMOVE)
            self._freed += size

    def _size(self) -> int:
        return os.fstat(self._output.fileno()).st_size

    def _read_from(self, start: int) -> bytes:
        size = self._size()
        start = max(size + start, 0) if start < 0 else min(start, size)
        return os.pread(self._output.fileno(), size - start, start)
