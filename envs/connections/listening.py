"""Connections that can dial the outside, or wait for it to dial in."""

import socket
from abc import abstractmethod
from typing import Any

from ..errors import GymwireError, NoClient, brief
from .admission import Admission
from .audition import Audition
from .base import Inbox, JsonConnection, Link
from .door import Door, Doorman, Ticket

# Under these keys of `connection_info`, a run tells its connections where the door is, and whether its port is
# known only to a program that the run has launched.
TICKET_KEY, PRIVATE_KEY = "_ticket", "_has_own_port"


class ListenableConnection(JsonConnection):
    """A connection that dials its address or, with `listen`, takes one client of all that dial it.

    Listening, it reads `token` and `origins` too. A script's address stays bound until its process ends.
    """

    def __init__(self, connection_info: dict[str, Any] | None = None) -> None:
        self.listens = (connection_info or {}).get("listen") or False
        if not isinstance(self.listens, bool):
            raise GymwireError(f"env.connection.listen must be true or false, not {brief(self.listens)}.")
        super().__init__(connection_info)

    def door(self) -> Door:
        """The door at this address, which is bound if this process has none there yet."""
        scheme, host, port = self._address
        return Door.at(host, port, Doorman(scheme, vars(self._admission), self._admit, self._tend))

    @abstractmethod
    async def _dial(self, inbox: Inbox) -> Link: ...

    @abstractmethod
    async def _admit(self, client: socket.socket) -> None:
        """At the door: read a new client's greeting, and raise `TurnedAway` unless it may come in."""

    @abstractmethod
    async def _attach(self, client: socket.socket, inbox: Inbox) -> Link:
        """In the replica's process: take over a client that has been admitted."""

    def _tend(self, client: socket.socket) -> None:
        """At the door: do what keeps a waiting client from giving up."""

    def _known_keys(self) -> tuple[str, ...]:
        return (*super()._known_keys(), *(("token", "origins") if self.listens else ()))

    def _listen_at(self, scheme: str, host: str, port: int) -> None:
        if self.listens:
            self._address, self._admission = (scheme, host, port), Admission(self._connection_info, host)

    async def _open(self, inbox: Inbox) -> Link:
        if not self.listens:
            return await self._dial(inbox)
        ticket: Ticket = self._connection_info.get(TICKET_KEY) or self.door().ticket
        if not (client := await ticket.claim()):
            raise NoClient(f"no client has connected to {self}")
        if self._connection_info.get(PRIVATE_KEY):
            return await self._attach(client, inbox)
        audition = Audition(inbox, ticket, self._attach)
        await audition.begin(client)
        return audition
