"""JSON lines over a child process's stdin and stdout."""

import asyncio
import subprocess
from typing import Any

from ..children import Child
from ..errors import GymwireError
from .base import Inbox, JsonConnection, Link
from .framing import Lines


class ProcessConnection(JsonConnection):
    """A child process. `connection_info`: `command`, as text or words. No shell runs it. Its stderr is ours."""

    KEYS = ("command",)
    _child: Child | None = None
    _reader: asyncio.ReadTransport | None = None

    def __init__(self, connection_info: dict[str, Any] | None = None) -> None:
        super().__init__(connection_info)
        if not self._connection_info.get("command"):
            raise GymwireError("ProcessConnection needs env.connection.command, such as 'python simulator.py'.")

    async def _open(self, inbox: Inbox) -> Link:
        loop, lines = asyncio.get_running_loop(), Lines(inbox, f"{self} ended")
        self._child = Child(self._connection_info["command"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        process = self._child.process
        self._reader, _ = await loop.connect_read_pipe(lambda: lines, process.stdout)
        lines.writer, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
        return lines

    def close(self) -> None:
        super().close()
        reader, child, self._reader, self._child = self._reader, self._child, None, None
        if reader:
            reader.close()
        if child:
            child.stop()

    def __str__(self) -> str:
        return "the child process"
