"""What every connection offers, and what the bundled JSON ones share."""

import asyncio
import codecs
import difflib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from pydantic_core import from_json, to_json

from ..errors import ConnectionFault, GymwireError, ProtocolError, brief
from ..messages import Frame
from ..redaction import redact

MAX_FRAME_BYTES = 64 * 2**20
MAX_UNREAD_FRAMES = 10_000
# Set by pydantic's JSON parser.
MAX_NESTING = 200


class UnaskedFrame(ProtocolError):
    """A frame came without a request, so the replies before it may have been paired with the wrong actions."""

    @classmethod
    def on(cls, connection: Connection, frame: object) -> UnaskedFrame:
        return cls(
            f"{connection} sent a frame that nobody asked for: {brief(frame)}. One extra frame shifts every later "
            "reply. Send exactly one reply per request, or override Env.connect to read a greeting. For a world that "
            "sends frames at its own pace, set env.period_s."
        )


class Connection(ABC):
    """The carrier of frames to and from the outside.

    Raise `ConnectionFault`, `OSError`, `EOFError` or `JSONDecodeError` when the outside fails. Gymwire then
    closes this connection and opens a new one. Do not reconnect and resend here: the episode is gone.
    """

    # Frames that have arrived and not been read, for a connection that can tell.
    unread: Sequence[Any] = ()
    # Whether frames wait here until they are read. If so, training reads early to find any that nobody asked for.
    queues_frames: ClassVar[bool] = True
    # Whether all connections with the same settings reach the same world.
    has_one_world: ClassVar[bool] = False

    def __init__(self, connection_info: dict[str, Any] | None = None) -> None:
        self._connection_info = connection_info or {}

    @abstractmethod
    async def connect(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    async def read(self) -> Frame:
        """The next frame: `{"observe_type": tag, **fields}`."""

    @abstractmethod
    async def send(self, data: Frame) -> None:
        """Send `{"action_type": tag, **fields}`."""

    async def recover(self) -> None:  # noqa: B027
        """Before an Env's last words: become able to send, if a failure or an unanswered request is in the way."""

    def __str__(self) -> str:
        url = getattr(self, "_connection_info", {}).get("url")
        return str(redact({"url": url})["url"]) if url else type(self).__name__


class Inbox:
    """The payloads that one transport has delivered, and how it ended."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.payloads: deque[bytes] = deque()
        self.failure: Exception | None = None
        self._arrival: asyncio.Future[None] | None = None

    def put(self, payload: bytes) -> None:
        if self.admits(len(payload)):
            self.payloads.append(payload)
            self._wake()

    def admits(self, size: int) -> bool:
        if size > self.max_bytes:
            self.refuse_size()
        elif len(self.payloads) >= MAX_UNREAD_FRAMES:
            self.fail(UnaskedFrame(f"{MAX_UNREAD_FRAMES:,} frames arrived unasked. Send one reply per action."))
        return self.failure is None

    def refuse_size(self) -> None:
        advice = "Send less, or raise env.connection.max_frame_bytes."
        self.fail(ProtocolError(f"A frame is larger than the limit of {self.max_bytes:,} bytes. {advice}"))

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        self._wake()

    async def get(self) -> bytes:
        while not self.payloads:
            if self.failure:
                raise self.failure
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        return self.payloads.popleft()

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


class Link(Protocol):
    """The writing side of an open transport, whose payloads arrive in an inbox."""

    def write(self, payload: bytes) -> None: ...

    def close(self) -> None: ...


class JsonConnection(Connection):
    """A connection with one JSON document per frame. It takes frames in as they arrive, and so notices unasked ones."""

    KEYS: ClassVar[tuple[str, ...]]
    _link: Link | None = None

    def __init__(self, connection_info: dict[str, Any] | None = None) -> None:
        super().__init__(connection_info)
        known = self._known_keys()
        # Other keys may be meant for a subclass or for the Env, so only near misses are refused.
        for key in self._connection_info.keys() - known:
            # One shared word, as in key_file and ca_file, does not make a near miss.
            cutoff = 0.85 if "_" in key else 0.65
            if nearest := difflib.get_close_matches(key, set(known) - self._connection_info.keys(), 1, cutoff):
                raise GymwireError(f"{type(self).__name__} has no env.connection.{key}. Did you mean {nearest[0]}?")
        if self._connection_info.get("listen") and "listen" not in known:
            raise GymwireError(f"{type(self).__name__} cannot listen. WebSocketConnection and TcpConnection can.")
        for key in ("host", "port") if self._connection_info.get("url") else ():
            if self._connection_info.get(key) is not None:
                raise GymwireError(
                    f"env.connection.{key} would be ignored beside env.connection.url. Put it in the URL."
                )
        limit = self._connection_info.get("max_frame_bytes", MAX_FRAME_BYTES)
        if not isinstance(limit, int | float) or not 1 <= limit < 2**63:
            raise GymwireError(f"env.connection.max_frame_bytes must be a positive number, not {brief(limit)}.")
        self._inbox = Inbox(int(limit))
        self._inbox.fail(ConnectionFault("the connection is not open"))

    def _known_keys(self) -> tuple[str, ...]:
        return (*self.KEYS, "max_frame_bytes")

    @abstractmethod
    async def _open(self, inbox: Inbox) -> Link: ...

    async def connect(self) -> None:
        self._inbox = Inbox(self._inbox.max_bytes)
        self.unread = self._inbox.payloads
        self._link = await self._open(self._inbox)

    def close(self) -> None:
        self._inbox.fail(ConnectionFault("the connection is closed"))
        link, self._link = self._link, None
        if link:
            link.close()

    def has_failed(self) -> bool:
        return self._inbox.failure is not None

    async def send(self, data: Frame) -> None:
        if self._inbox.failure:
            raise self._inbox.failure
        assert self._link
        self._link.write(to_json(data))

    async def read(self) -> Frame:
        payload = await self._inbox.get()
        try:
            return from_json(payload.removeprefix(codecs.BOM_UTF8), cache_strings="keys")
        except ValueError as error:
            if "recursion limit" in str(error):
                raise ProtocolError(f"A frame is nested deeper than the limit of {MAX_NESTING} levels.") from None
            raise ConnectionFault(f"a frame is not JSON ({error}): {brief(payload)}", "garbled") from None
