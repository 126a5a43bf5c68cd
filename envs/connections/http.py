"""JSON over HTTP: each request is a POST, and its response is the reply."""

import asyncio
import uuid
from http import HTTPStatus
from typing import Any

from ..errors import ConnectionFault, ProtocolError, brief
from .base import Inbox, JsonConnection, Link
from .task_link import TaskLink
from .urls import headers_of, parse_url, tls_context, without_login

SESSION_HEADER = "Gymwire-Session"
# Beside the server's own errors, these say that a new session may well work.
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.GONE, HTTPStatus.TOO_MANY_REQUESTS)


class HttpConnection(JsonConnection):
    """An HTTP client. `connection_info`: `url` (http:// or https://), and optionally `headers` and `ca_file`.

    Each connection is a session, with cookies of its own and a random name in the header `Gymwire-Session`.
    """

    KEYS = ("url", "headers", "ca_file")

    def __init__(self, connection_info: dict[str, Any] | None = None) -> None:
        super().__init__(connection_info)
        url = parse_url(self._connection_info, ("http", "https"))
        self._url, self._secure = without_login(url), url.scheme == "https"
        self._headers = {"Content-Type": "application/json"} | headers_of(self._connection_info, url)

    async def connect(self) -> None:
        import aiohttp

        # Without `unsafe`, a server that is named by its IP address could set no cookie.
        self._name, self._cookies = uuid.uuid4().hex, aiohttp.CookieJar(unsafe=True)
        await super().connect()

    async def recover(self) -> None:
        """The session goes on."""
        self.close()
        await super().connect()

    async def _open(self, inbox: Inbox) -> Link:
        return await TaskLink.start(self._converse, inbox)

    async def _converse(self, requests: asyncio.Queue[bytes], inbox: Inbox, is_open: asyncio.Event) -> None:
        import aiohttp

        tls = tls_context(self._connection_info.get("ca_file")) if self._secure else True
        async with aiohttp.ClientSession(
            headers=self._headers | {SESSION_HEADER: self._name},
            cookie_jar=self._cookies,
            timeout=aiohttp.ClientTimeout(),
        ) as session:
            is_open.set()
            while True:
                request = await requests.get()
                try:
                    # A redirect would carry the headers to a host that the user did not name.
                    async with session.post(self._url, data=request, allow_redirects=False, ssl=tls) as response:
                        body = bytearray()
                        async for piece in response.content.iter_any():
                            body += piece
                            if not inbox.admits(len(body)):
                                return
                except aiohttp.ClientConnectorError as error:
                    raise ConnectionFault(f"could not connect to {self}: {error.os_error}", "unreachable") from None
                except aiohttp.ClientError as error:
                    raise ConnectionFault(f"the request failed ({type(error).__name__})") from None
                self._check_status(response.status, bytes(body))
                if response.status != HTTPStatus.NO_CONTENT:
                    inbox.put(bytes(body))

    def _check_status(self, status: int, body: bytes) -> None:
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _PASSING:
            raise ConnectionFault(f"the server answered with status {status}: {brief(body)}")
        if status >= HTTPStatus.MULTIPLE_CHOICES:
            raise ProtocolError(f"{self} answered a POST with status {status}: {brief(body)}. Check env.connection.")
