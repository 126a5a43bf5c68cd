"""One JSON document per line, over TCP or a child process's stdin and stdout."""

import asyncio
import subprocess
from typing import Any
from urllib.parse import urlsplit

from ..children import Child
from ..errors import ConnectionFault, GymwireError
from .base import Inbox, JsonConnection


class _Lines(asyncio.Protocol):
    """The receiver that splits a stream of bytes into lines."""

    def __init__(self, inbox: Inbox, ending: str) -> None:
        self._inbox = inbox
        self._ending = ending
        self._partial = bytearray()

    def data_received(self, data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        if lines and self._partial:
            lines[0] = bytes(self._partial + lines[0])
            self._partial.clear()
        for line in lines:
            if line and not line.isspace():
                self._inbox.put(line)
        if rest and self._inbox.admits(len(self._partial) + len(rest)):
            self._partial += rest

    def connection_lost(self, exc: Exception | None) -> None:
        self._inbox.fail(ConnectionFault(self._ending))


class _LineConnection(JsonConnection):
    """A connection with one JSON document on each line."""

    _writer: asyncio.WriteTransport | None = None

    def _write(self, payload: bytes) -> None:
        if not self._writer or self._writer.is_closing():
            raise ConnectionFault("the other side no longer reads")
        self._writer.write(payload + b"\n")

    def close(self) -> None:
        self._inbox.fail(ConnectionFault("the connection is closed"))
        writer, self._writer = self._writer, None
        if writer and not writer.is_closing():
            writer.abort()


class TcpConnection(_LineConnection):
    """A TCP client. `connection_info`: `url` (tcp://HOST:PORT), or `port` and optionally `host` (127.0.0.1)."""

    KEYS = ("url", "host", "port")

    def __init__(self, connection_info: dict[str, Any] | None = None) -> None:
        super().__init__(connection_info)
        info = self._connection_info
        try:
            url = urlsplit(str(info.get("url", "")))
            self._host = url.hostname or str(info.get("host", "127.0.0.1"))
            self._port = url.port or int(info.get("port", 0))
        except TypeError, ValueError:
            self._port = 0
        if not 0 < self._port < 2**16:
            raise GymwireError("TcpConnection needs env.connection.url=tcp://HOST:PORT, or a host and port.")

    async def _open(self, inbox: Inbox) -> None:
        self._writer, _ = await asyncio.get_running_loop().create_connection(
            lambda: _Lines(inbox, "the connection was dropped"), self._host, self._port
        )

    def __str__(self) -> str:
        return f"tcp://{self._host}:{self._port}"


class ProcessConnection(_LineConnection):
    """A child process. `connection_info`: `command`, as text or words. No shell runs it. Its stderr is ours."""

    KEYS = ("command",)
    _child: Child | None = None
    _reader: asyncio.ReadTransport | None = None

    def __init__(self, connection_info: dict[str, Any] | None = None) -> None:
        super().__init__(connection_info)
        if not self._connection_info.get("command"):
            raise GymwireError("ProcessConnection needs env.connection.command, such as 'python simulator.py'.")

    async def _open(self, inbox: Inbox) -> None:
        loop = asyncio.get_running_loop()
        self._child = Child(self._connection_info["command"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        process = self._child.process
        self._reader, _ = await loop.connect_read_pipe(lambda: _Lines(inbox, f"{self} ended"), process.stdout)
        self._writer, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)

    def close(self) -> None:
        super().close()
        reader, child, self._reader, self._child = self._reader, self._child, None, None
        if reader:
            reader.close()
        if child:
            child.stop()

    def __str__(self) -> str:
        return "the child process"
