"""The frames of a world that sends them when it likes."""

import asyncio
import time
from collections import deque
from typing import NamedTuple

from ..messages import Frame
from .base import MAX_UNREAD_FRAMES, Connection


class Arrival(NamedTuple):
    """A frame, and when it came."""

    frame: Frame
    at: float


class FrameFeed:
    """A reader that takes a connection's frames in as they come. It also keeps what is known about their sender."""

    def __init__(self, connection: Connection) -> None:
        self.arrivals = deque[Arrival](maxlen=MAX_UNREAD_FRAMES)
        # Whether frames have been lost, since nobody took them for so long.
        self.has_overflowed = False
        # Whether the sender marks the first frame of an episode. None until that is known.
        self.marks_episodes: bool | None = None
        self._failure: Exception | None = None
        self._news = asyncio.Event()
        self._task = asyncio.create_task(self._listen(connection))

    async def peek(self, until: float | None = None) -> Arrival | None:
        """The oldest arrival, which stays. None if there is none by that time."""
        while not self.arrivals:
            if self._failure:
                raise self._failure
            self._news.clear()
            try:
                async with asyncio.timeout(None if until is None else until - time.monotonic()):
                    await self._news.wait()
            except TimeoutError:
                break
        return self.arrivals[0] if self.arrivals else None

    def clear(self) -> None:
        self.arrivals.clear()
        self.has_overflowed = False

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task], timeout=1)

    async def _listen(self, connection: Connection) -> None:
        try:
            while True:
                frame = await connection.read()
                if isinstance(frame, dict) and "first" in frame:
                    self.marks_episodes = True
                self.has_overflowed |= len(self.arrivals) == MAX_UNREAD_FRAMES
                self.arrivals.append(Arrival(frame, time.monotonic()))
                self._news.set()
                if not connection.unread:
                    # A `read` that never waits must not keep the loop to itself.
                    await asyncio.sleep(0)
        except Exception as error:
            self._failure = error
            self._news.set()
