"""The server's side of a WebSocket: the handshake at the door, and then the frames in a worker.

picows cannot take over a socket that another process has accepted, so this side uses the protocol of `websockets`.
"""

import asyncio
import logging
import socket
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import parse_qs, unquote, urlsplit

from websockets.exceptions import PayloadTooBig
from websockets.frames import DATA_OPCODES, CloseCode, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

from ..errors import ConnectionFault, brief
from .admission import Admission
from .base import Inbox
from .door import MAX_GREETING_BYTES, TurnedAway

_SILENT = logging.Logger("gymwire.websocket", logging.CRITICAL)
_LONGEST_PING = 131


async def shake_hands(client: socket.socket, admission: Admission) -> None:
    """Answer a client's opening request, or raise `TurnedAway`."""
    loop, protocol, received = asyncio.get_running_loop(), ServerProtocol(logger=_SILENT), 0
    while not (events := protocol.events_received()):
        if protocol.handshake_exc or received > MAX_GREETING_BYTES:
            raise TurnedAway("it does not speak WebSocket")
        if not (data := await loop.sock_recv(client, MAX_GREETING_BYTES)):
            raise ConnectionResetError
        received += len(data)
        protocol.receive_data(data)
    request = events[0]
    assert isinstance(request, Request)
    objection = _objection_to(request, admission, client.getsockname()[1])
    response = protocol.reject(HTTPStatus.FORBIDDEN, "Not admitted.\n") if objection else protocol.accept(request)
    await loop.sock_sendall(client, response.serialize())
    if response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
        raise TurnedAway(objection or "it does not speak WebSocket")


def answer_ping(client: socket.socket) -> None:
    """If one is the next frame. All else is left for the replica that gets this client."""
    head = client.recv(_LONGEST_PING, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    # After two bytes of header, of which the second has the length, come four of the mask.
    if len(head) > 1 and head[0] == 0x80 | Opcode.PING and len(head) >= (size := 6 + head[1] % 0x80):
        protocol = ServerProtocol(state=State.OPEN, logger=_SILENT)
        protocol.receive_data(client.recv(size))
        client.send(b"".join(protocol.data_to_send()))


def _objection_to(request: Request, admission: Admission, port: int) -> str | None:
    if admission.token:
        # A page cannot set a header, and a token pasted into a URL may hold a plus sign.
        shown = parse_qs(urlsplit(request.path).query.replace("+", "%2B")).get("token", [])
        shown += (unquote(each.removeprefix("Bearer ")) for each in request.headers.get_all("Authorization"))
        return None if any(map(admission.is_token, shown)) else "it did not present env.connection.token"
    for origin in request.headers.get_all("Origin"):
        if not admission.allows_origin(origin, port):
            return f"it is a web page from {brief(origin)}. To let it in, add that to env.connection.origins"
    return None


class AcceptedSocket(asyncio.Protocol):
    """The server's side of one WebSocket whose handshake is done."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox, self._pieces = inbox, list[Any]()
        self._protocol = ServerProtocol(state=State.OPEN, max_size=inbox.max_bytes, logger=_SILENT)

    @classmethod
    async def on(cls, client: socket.socket, inbox: Inbox) -> Self:
        return (await asyncio.get_running_loop().create_connection(lambda: cls(inbox), sock=client))[1]

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        protocol = self._protocol
        protocol.receive_data(data)
        for frame in protocol.events_received():
            if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                self._pieces.append(frame.data)
                if frame.fin:
                    self._inbox.put(b"".join(self._pieces))
                    self._pieces.clear()
        self._flush()
        if isinstance(protocol.parser_exc, PayloadTooBig):
            self._inbox.refuse_size()
        elif protocol.state is not State.OPEN:
            self._inbox.fail(ConnectionFault(f"the client closed the connection ({protocol.close_sent})"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._inbox.fail(ConnectionFault("the connection was dropped"))

    def write(self, payload: bytes) -> None:
        self._protocol.send_text(payload)
        self._flush()

    def close(self) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
            self._flush()
        self._transport.abort()

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if data and not self._transport.is_closing():
                self._transport.write(data)
