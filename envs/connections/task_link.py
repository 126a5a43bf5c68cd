"""A link for a library whose client lives in an `async with` block."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Self

from ..errors import ConnectionFault
from .base import Inbox

# Opens a client, sets the event, and from then on sends what is in the queue and fills the inbox.
Conversation = Callable[[asyncio.Queue[bytes], Inbox, asyncio.Event], Coroutine[Any, Any, None]]


class TaskLink:
    """A conversation in a task of its own. Whatever ends it fails the inbox."""

    def __init__(self, converse: Conversation, inbox: Inbox) -> None:
        self._requests, self._is_open = asyncio.Queue[bytes](), asyncio.Event()
        self._task = asyncio.create_task(self._run(converse, inbox))

    @classmethod
    async def start(cls, converse: Conversation, inbox: Inbox) -> Self:
        link = cls(converse, inbox)
        try:
            await link._is_open.wait()
            if inbox.failure:
                raise inbox.failure
        except BaseException:
            link.close()
            raise
        return link

    def write(self, payload: bytes) -> None:
        self._requests.put_nowait(payload)

    def close(self) -> None:
        self._task.cancel()

    async def _run(self, converse: Conversation, inbox: Inbox) -> None:
        try:
            await converse(self._requests, inbox, self._is_open)
        except Exception as error:
            inbox.fail(error)
        finally:
            inbox.fail(ConnectionFault("the connection is closed"))
            self._is_open.set()
