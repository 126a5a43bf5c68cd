"""JSON over WebSocket."""

import base64
import functools
import logging
import ssl
from typing import Any
from urllib.parse import unquote, urlsplit

from picows import WSCloseCode, WSError, WSFrame, WSListener, WSMsgType, WSTransport, ws_connect

from ..errors import ConnectionFault, GymwireError
from ..redaction import redact
from .base import Inbox, JsonConnection

# Failures are raised and counted, so picows need not log each one too.
_SILENT = logging.Logger("gymwire.websocket", logging.CRITICAL)
_DATA = (WSMsgType.TEXT, WSMsgType.BINARY, WSMsgType.CONTINUATION)


class WebSocketConnection(JsonConnection):
    """A WebSocket client. `connection_info`: `url` (ws:// or wss://), and optionally `headers` and `ca_file`."""

    KEYS = ("url", "headers", "ca_file")

    def __init__(self, connection_info: dict[str, Any] | None = None) -> None:
        super().__init__(connection_info)
        self._transport: WSTransport | None = None
        given = self._connection_info.get("url")
        try:
            url = urlsplit(str(given))
            valid = url.scheme in ("ws", "wss") and url.hostname and url.port != 0
        except ValueError:
            url, valid = None, False
        if not (url and valid):
            shown = redact({"url": given})["url"]
            advice = " In a login, write / as %2F, ? as %3F and # as %23." if "@" in str(given) else ""
            raise GymwireError(f"env.connection.url must look like ws://HOST:PORT or wss://HOST, not {shown}.{advice}")
        self._url = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
        self._secure = url.scheme == "wss"
        headers = self._connection_info.get("headers") or {}
        if not isinstance(headers, dict) or any("\n" in f"{name}{value}".strip() for name, value in headers.items()):
            raise GymwireError("env.connection.headers must map each header's name to a value of one line.")
        self._headers = {name: str(value).strip() for name, value in headers.items()}
        if url.username:
            login = unquote(f"{url.username}:{url.password or ''}").encode()
            self._headers.setdefault("Authorization", f"Basic {base64.b64encode(login).decode()}")

    async def _open(self, inbox: Inbox) -> None:
        try:
            self._transport, _ = await ws_connect(
                lambda: _Listener(inbox),
                self._url,
                ssl_context=_tls_context(self._connection_info.get("ca_file")) if self._secure else None,
                extra_headers=self._headers,
                max_frame_size=inbox.max_bytes,
                # A redirect would carry the headers to a host that the user did not name.
                max_redirects=0,
                logger_name=_SILENT,
            )
        except WSError as error:
            raise ConnectionFault(f"the WebSocket handshake failed: {error}") from None

    def _write(self, payload: bytes) -> None:
        assert self._transport
        self._transport.send(WSMsgType.TEXT, payload)

    def close(self) -> None:
        self._inbox.fail(ConnectionFault("the connection is closed"))
        transport, self._transport = self._transport, None
        if transport and not transport.is_disconnected:
            transport.send_close(WSCloseCode.OK)
            transport.disconnect(graceful=not transport.underlying_transport.get_write_buffer_size())


class _Listener(WSListener):
    """The receiver of one WebSocket's frames."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._pieces = bytearray()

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


@functools.cache
def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise GymwireError(f"Cannot read certificates from env.connection.ca_file={ca_file}: {error}") from None
