"""Choosing a replica's client, so that one which connects and says nothing keeps no other out."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

from ..errors import ConnectionFault
from .base import Inbox, Link
from .door import Ticket

# How long a client has the replica to itself without a word, and how often another is then looked for.
HEAD_START_S, LOOK_S = 2, 0.1
MAX_CANDIDATES = 16

Attach = Callable[[socket.socket, Inbox], Awaitable[Link]]


class Audition:
    """A link to whichever client answers first. While all are silent, surplus ones are told the same, and may win."""

    def __init__(self, inbox: Inbox, ticket: Ticket, attach: Attach) -> None:
        self._inbox, self._ticket, self._attach = inbox, ticket, attach
        self._candidates: list[_Candidate] = []
        # What has been written so far, until there is a winner.
        self._script: list[bytes] | None = []
        self._search: asyncio.Task[None] | None = None

    async def begin(self, first: socket.socket) -> None:
        await self._add(first)
        if self._script is not None:
            self._search = asyncio.create_task(self._find_rivals())

    def write(self, payload: bytes) -> None:
        if self._script is not None:
            self._script.append(payload)
        for candidate in self._candidates:
            candidate.write(payload)

    def close(self) -> None:
        self._keep_only(None)

    def hear(self, candidate: _Candidate, payload: bytes) -> None:
        if self._script is not None and len(self._candidates) > 1 and b"{" not in payload[:8]:
            self._drop(candidate)
        elif candidate in self._candidates:
            if self._script is not None:
                self._keep_only(candidate)
            self._inbox.put(payload)

    def lose(self, candidate: _Candidate, error: Exception) -> None:
        if self._candidates == [candidate]:
            self._inbox.fail(error)
        else:
            self._drop(candidate)

    async def _add(self, client: socket.socket) -> None:
        candidate = _Candidate(self, self._inbox.max_bytes)
        self._candidates.append(candidate)
        candidate.link = await self._attach(client, candidate)
        for payload in self._script or ():
            candidate.write(payload)

    async def _find_rivals(self) -> None:
        await asyncio.sleep(HEAD_START_S)
        with contextlib.suppress(OSError):
            while True:
                if client := await self._ticket.claim(is_rival=True):
                    await self._add(client)
                if len(self._candidates) > MAX_CANDIDATES:
                    self._drop(self._candidates[1])
                await asyncio.sleep(LOOK_S)

    def _keep_only(self, winner: _Candidate | None) -> None:
        self._script = None
        if self._search:
            self._search.cancel()
        for candidate in [each for each in self._candidates if each is not winner]:
            self._drop(candidate)

    def _drop(self, candidate: _Candidate) -> None:
        if candidate in self._candidates:
            self._candidates.remove(candidate)
            if candidate.link:
                candidate.link.close()


class _Candidate(Inbox):
    """One client of an audition. As an inbox, it passes everything on."""

    link: Link | None = None

    def __init__(self, audition: Audition, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self._audition = audition

    def put(self, payload: bytes) -> None:
        if self.admits(len(payload)):
            self._audition.hear(self, payload)

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._audition.lose(self, error)

    def write(self, payload: bytes) -> None:
        # Its transport reports the loss.
        with contextlib.suppress(ConnectionFault):
            if self.link and not self.failure:
                self.link.write(payload)
