"""JSON over WebSocket."""

import logging
import socket
from typing import Any

from picows import WSCloseCode, WSError, WSFrame, WSListener, WSMsgType, WSTransport, ws_connect

from ..errors import ConnectionFault, GymwireError
from .base import Inbox, Link
from .listening import ListenableConnection
from .urls import headers_of, parse_url, tls_context, without_login
from .websocket_server import AcceptedSocket, answer_ping, shake_hands

# Failures are raised and counted, so picows need not log each one too.
_SILENT = logging.Logger("gymwire.websocket", logging.CRITICAL)
_DATA = (WSMsgType.TEXT, WSMsgType.BINARY, WSMsgType.CONTINUATION)


class WebSocketConnection(ListenableConnection):
    """A WebSocket client, or with `listen` a server.

    `connection_info`: `url` (ws:// or wss://), and for a client optionally `headers` and `ca_file`.
    """

    KEYS = ("url", "headers", "ca_file", "listen")

    def __init__(self, connection_info: dict[str, Any] | None = None) -> None:
        super().__init__(connection_info)
        url = parse_url(self._connection_info, ("ws", "wss"), self.listens)
        self._url, self._secure = without_login(url), url.scheme == "wss"
        self._headers = headers_of(self._connection_info, url)
        if self.listens and self._secure:
            raise GymwireError("Gymwire does not listen with TLS. Listen at ws://, behind a proxy that serves wss://.")
        if self.listens and (url.query or url.username):
            raise GymwireError("An address to listen at has no login or query. For a secret, set env.connection.token.")
        self._listen_at("ws", url.hostname or "127.0.0.1", url.port or 0)

    async def _dial(self, inbox: Inbox) -> Link:
        dialled = _DialledSocket(inbox)
        try:
            dialled.transport, _ = await ws_connect(
                lambda: dialled,
                self._url,
                ssl_context=tls_context(self._connection_info.get("ca_file")) if self._secure else None,
                extra_headers=self._headers,
                max_frame_size=inbox.max_bytes,
                # A redirect would carry the headers to a host that the user did not name.
                max_redirects=0,
                logger_name=_SILENT,
            )
        except WSError as error:
            raise ConnectionFault(f"the WebSocket handshake failed: {error}") from None
        return dialled

    async def _admit(self, client: socket.socket) -> None:
        await shake_hands(client, self._admission)

    def _tend(self, client: socket.socket) -> None:
        answer_ping(client)

    async def _attach(self, client: socket.socket, inbox: Inbox) -> Link:
        return await AcceptedSocket.on(client, inbox)


class _DialledSocket(WSListener):
    """The client's side of one open WebSocket."""

    transport: WSTransport

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._pieces = bytearray()

    def write(self, payload: bytes) -> None:
        self.transport.send(WSMsgType.TEXT, payload)

    def close(self) -> None:
        transport = self.transport
        if not transport.is_disconnected:
            transport.send_close(WSCloseCode.OK)
            transport.disconnect(graceful=not transport.underlying_transport.get_write_buffer_size())

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        if frame.msg_type == WSMsgType.CLOSE:
            code = int.from_bytes(frame.get_payload_as_bytes()[:2])
            has_crashed = code == WSCloseCode.INTERNAL_ERROR.value
            why = frame.get_close_reason() or ("its handler failed" if has_crashed else "no reason given")
            how = f" with code {code}" if code else ""
            self._inbox.fail(ConnectionFault(f"the server closed the connection{how} ({why})"))
            transport.send_close(WSCloseCode.OK)
            transport.disconnect()
        elif frame.msg_type in _DATA:
            if frame.fin and not self._pieces:
                self._inbox.put(frame.get_payload_as_bytes())
            elif self._inbox.admits(len(self._pieces) + frame.payload_size):
                self._pieces += frame.get_payload_as_memoryview()
                if frame.fin:
                    self._inbox.put(bytes(self._pieces))
                    self._pieces.clear()

    def on_ws_disconnected(self, transport: WSTransport) -> None:
        sent = transport.close_handshake and transport.close_handshake.sent
        if sent and sent.code == WSCloseCode.MESSAGE_TOO_BIG:
            self._inbox.refuse_size()
        self._inbox.fail(ConnectionFault("the connection was dropped"))
