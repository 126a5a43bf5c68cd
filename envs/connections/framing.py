"""Cutting a stream of bytes into frames."""

import asyncio
from typing import Literal

from ..errors import ConnectionFault
from .base import Inbox

ByteOrder = Literal["little", "big"]
PREFIX_BYTES = 4


class ByteStream(asyncio.Protocol):
    """One open stream. It puts the payloads that arrive into an inbox, and writes others to `writer`."""

    writer: asyncio.WriteTransport

    def __init__(self, inbox: Inbox, ending: str = "the connection was dropped") -> None:
        self._inbox, self._ending = inbox, ending
        self._partial = bytearray()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inbox.fail(ConnectionFault(self._ending))

    def write(self, payload: bytes) -> None:
        if self.writer.is_closing():
            raise ConnectionFault("the other side no longer reads")
        self.writer.write(self._framed(payload))

    def close(self) -> None:
        if not self.writer.is_closing():
            self.writer.abort()

    def _framed(self, payload: bytes) -> bytes:
        raise NotImplementedError


class Lines(ByteStream):
    """A stream with a payload on each line."""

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

    def _framed(self, payload: bytes) -> bytes:
        return payload + b"\n"


class LengthPrefixed(ByteStream):
    """A stream in which each payload follows its length, as an unsigned integer of four bytes."""

    def __init__(self, inbox: Inbox, byte_order: ByteOrder) -> None:
        super().__init__(inbox)
        self._byte_order: ByteOrder = byte_order

    def data_received(self, data: bytes) -> None:
        partial = self._partial
        partial += data
        while len(partial) >= PREFIX_BYTES:
            size = int.from_bytes(partial[:PREFIX_BYTES], self._byte_order)
            if not self._inbox.admits(size):
                partial.clear()
            if len(partial) < PREFIX_BYTES + size:
                return
            self._inbox.put(bytes(partial[PREFIX_BYTES : PREFIX_BYTES + size]))
            del partial[: PREFIX_BYTES + size]

    def _framed(self, payload: bytes) -> bytes:
        return len(payload).to_bytes(PREFIX_BYTES, self._byte_order) + payload
