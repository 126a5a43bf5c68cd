"""The simulators that `env.launch` starts."""

import contextlib
import mmap
import os
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable
from typing import Any

from ...envs.children import Child, split_command
from ...envs.connections.door import Door
from ...envs.recipe import fill
from .ports import PortReservation

# Output that the learner has taken is freed in pieces of this size.
PIECE_BYTES = 2**20
LAST_WORDS_BYTES = 2000


class Simulator:
    """One command, restarted on a new port if it dies or hangs. Its output is kept until the learner takes it.

    For a command that dials its port, `open_door` listens there first.
    """

    def __init__(
        self, command: str | list[Any], index: int, name: str, open_door: Callable[[int], Door] | None = None
    ) -> None:
        self.name, self._open_door = name, open_door
        self._command, self._index = split_command(command), index
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._taken = self._freed = 0
        # Its last words are asked for after it has stopped.
        weakref.finalize(self, self._output.close)
        self._start()

    def _start(self) -> None:
        with contextlib.ExitStack() as held:
            reservation = PortReservation()
            held.callback(reservation.release)
            if self._open_door:
                held.callback(self._open_door(reservation.port).close)
            command = fill(self._command, self._index, reservation.port)
            self._child = Child(command, stdin=subprocess.DEVNULL, stdout=self._output, stderr=subprocess.STDOUT)
            self._port_hold, self.port = held.pop_all(), reservation.port
        self.has_answered, self.started_at = False, time.monotonic()

    def exit_code(self) -> int | None:
        return self._child.process.poll()

    def restart(self) -> None:
        self._child.stop()
        # Replicas tell a restart by the port, so the old one is held until the new one is chosen.
        with self._port_hold:
            self._start()

    def terminate(self) -> None:
        """Ask it to end, without waiting."""
        self._child.terminate()

    def stop(self) -> None:
        self._child.stop()
        self._port_hold.close()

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
