"""JSON over TCP."""

import asyncio
import contextlib
import socket
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import from_json

from ..errors import GymwireError, brief
from .base import Inbox, Link
from .door import MAX_GREETING_BYTES, TurnedAway
from .framing import ByteStream, LengthPrefixed, Lines
from .listening import ListenableConnection


class TcpConnection(ListenableConnection):
    """A TCP client, or with `listen` a server.

    `connection_info`: `url` (tcp://HOST:PORT), or `port` and optionally `host` (127.0.0.1). A frame is a line, or with
    `length_prefix` (little or big) follows its length in four bytes of that order.
    """

    KEYS = ("url", "host", "port", "length_prefix", "listen")

    def __init__(self, connection_info: dict[str, Any] | None = None) -> None:
        super().__init__(connection_info)
        info = self._connection_info
        try:
            url = urlsplit(str(info.get("url", "")))
            self._host = url.hostname or str(info.get("host", "127.0.0.1"))
            self._port = int(info.get("port", -1)) if url.port is None else url.port
        except TypeError, ValueError:
            self._port = -1
        if not (0 if self.listens else 1) <= self._port < 2**16:
            raise GymwireError("TcpConnection needs env.connection.url=tcp://HOST:PORT, or a host and port.")
        self._byte_order = info.get("length_prefix")
        if self._byte_order not in (None, "little", "big"):
            raise GymwireError(f"env.connection.length_prefix must be little or big, not {brief(self._byte_order)}.")
        self._listen_at("tcp", self._host, self._port)

    async def _dial(self, inbox: Inbox) -> Link:
        return await self._stream_on(inbox, host=self._host, port=self._port)

    async def _admit(self, client: socket.socket) -> None:
        """Where a token is wanted, the client's first frame is `{"token": ...}`."""
        if not self._admission.token:
            return
        inbox = Inbox(MAX_GREETING_BYTES)
        stream = self._stream(inbox)
        # Byte by byte, since whatever follows belongs to the replica that gets this client.
        while not (inbox.payloads or inbox.failure):
            if not (byte := await asyncio.get_running_loop().sock_recv(client, 1)):
                raise ConnectionResetError
            stream.data_received(byte)
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if self._admission.is_token(from_json(inbox.payloads[0])["token"]):
                return
        raise TurnedAway('its first frame was not {"token": ...} with the right env.connection.token')

    async def _attach(self, client: socket.socket, inbox: Inbox) -> Link:
        return await self._stream_on(inbox, sock=client)

    async def _stream_on(self, inbox: Inbox, **where: Any) -> ByteStream:
        stream = self._stream(inbox)
        stream.writer, _ = await asyncio.get_running_loop().create_connection(lambda: stream, **where)
        return stream

    def _stream(self, inbox: Inbox) -> ByteStream:
        return LengthPrefixed(inbox, self._byte_order) if self._byte_order else Lines(inbox)

    def __str__(self) -> str:
        return f"tcp://{self._host}:{self._port}"
