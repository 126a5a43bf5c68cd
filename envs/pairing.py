"""Finding out whether a connection's replies still answer its requests.

Frames carry no serial number. But once an extra frame has been taken for a reply, one real reply is always on its
way. So a connection that stays silent for longer than a reply takes has been paired correctly all along.
"""

import asyncio
import time

from .connections.base import Connection, JsonConnection, UnaskedFrame
from .messages import Frame

# The silence that is asked for, on top of twice the slowest recent reply.
QUIET_S = 0.1
# A `read` that answers this often without a request, or for this long, makes frames up and has no queue to shift.
ENDLESS_READS, ENDLESS_S = 32, 2


class Pairing:
    """The evidence that one open connection gives one reply for each request.

    It stands in for the connection's `read`. A bundled connection shows what has arrived. With `reads_ahead`, any
    other is asked by a `read` that stays pending, since cancelling one might lose the reply that it later gets.
    """

    def __init__(self, connection: Connection, reads_ahead: bool) -> None:
        self._connection, self._read = connection, connection.read
        connection.read = self._counted_read
        self._has_inbox = isinstance(connection, JsonConnection)
        # False once it is clear that this protocol is not one frame for one request.
        self._applies = self._has_inbox or (reads_ahead and connection.queues_frames)
        self.makes_frames_up = False
        # Reading ahead may have moved the world of such a connection on, so its episode must start again.
        self.has_spoilt_episode = False
        self._ahead: asyncio.Task[list[Frame]] | None = None
        self._reads = 0
        self._slowest_s = self._earlier_slowest_s = 0.0
        self._asked_at = 0.0
        # None while nothing has been read since the last confirmation.
        self._answered_at: float | None = None

    def asking(self) -> None:
        self._reads, self._asked_at = 0, time.monotonic()

    def answered(self) -> None:
        self._answered_at = time.monotonic()
        self._slowest_s = max(self._slowest_s, self._answered_at - self._asked_at)
        if self._reads != 1:
            self._applies = False

    def has_frame(self) -> bool:
        """Whether a frame is waiting that nobody asked for."""
        ahead = self._ahead
        return self._applies and bool(self._connection.unread or (ahead and ahead.done() and ahead.result()))

    async def confirm_first(self, timeout_s: float) -> None:
        """A greeting that came late was just taken for the first reply. If so, the real one arrives now."""
        if self._has_inbox:
            # The first reply may have waited for a program to start, and says nothing about the later ones.
            self._slowest_s = 0.0
        await self.confirm(timeout_s)
        self._earlier_slowest_s = 0.0

    async def confirm(self, timeout_s: float) -> None:
        """Wait for the silence, or raise `UnaskedFrame`."""
        if not self._applies:
            return
        silence_s = min(QUIET_S + 2 * max(self._slowest_s, self._earlier_slowest_s), timeout_s)
        if self._answered_at is not None:
            remaining_s = max(self._answered_at + silence_s - time.monotonic(), 0.01)
            await (asyncio.sleep(remaining_s) if self._has_inbox else self._read_ahead(remaining_s))
        if self.has_frame():
            frame = self._ahead.result()[0] if self._ahead else self._connection.unread[0]
            if self._has_inbox or not await self._answers_endlessly(silence_s):
                raise UnaskedFrame.on(self._connection, frame)
            self._applies, self.makes_frames_up, self.has_spoilt_episode = False, True, True
        if self._answered_at is not None:
            self._answered_at, self._earlier_slowest_s, self._slowest_s = None, self._slowest_s, 0.0

    def close(self) -> None:
        if self._ahead:
            self._ahead.cancel()

    async def _counted_read(self) -> Frame:
        self._reads += 1
        if self._ahead:
            ahead, self._ahead = self._ahead, None
            if frames := await ahead:
                return frames[0]
        return await self._read()

    async def _read_ahead(self, timeout_s: float) -> bool:
        """Whether the `read` ended in time."""

        async def read() -> list[Frame]:
            try:
                return [await self._read()]
            except Exception:
                # Such as its own timeout, or an empty list. A real failure shows again at the next `read`.
                return []

        self._ahead = self._ahead or asyncio.create_task(read())
        return bool((await asyncio.wait([self._ahead], timeout=timeout_s))[0])

    async def _answers_endlessly(self, silence_s: float) -> bool:
        deadline = time.monotonic() + max(ENDLESS_S, 2 * silence_s)
        for _ in range(ENDLESS_READS):
            self._ahead = None
            if not (await self._read_ahead(silence_s) and self.has_frame()):
                return False
            if time.monotonic() > deadline:
                break
        self._ahead = None
        return True
