"""One listening address, whose clients go to replicas in any process.

The door admits each client, and keeps it until a replica claims one. A replica on the same machine is handed the
client's very socket, so no frame passes through the door. For one on another machine, the door relays the bytes.
"""

import asyncio
import contextlib
import hmac
import logging
import secrets
import select
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from typing import ClassVar, NamedTuple

from ..errors import ConnectionFault, GymwireError
from ..loop import spawn, wait

# What a client may take to be admitted.
MAX_GREETING_BYTES, GREETING_S = 16_384, 10
MAX_WAITING_CLIENTS = 1024
# How long a claim waits for a client. The door ends that wait, so that no client is sent to a replica that has left.
CLAIM_S = 0.5
MAX_REASONS_LOGGED = 20
_SECRET_BYTES = 32
_YES, _NO = b"y", b"n"

_SEAT_BYTES = 4
TEND_EVERY_S = 0.5

Take = Callable[[socket.socket], Awaitable[None]]

log = logging.getLogger(__name__)


class TurnedAway(Exception):
    """A client may not come in. The message says why."""


class Doorman(NamedTuple):
    """What a door needs to know of its protocol and its settings."""

    scheme: str
    # Equal for two that let the same clients in.
    rules: object
    # Reads a client's greeting, and may raise `TurnedAway`.
    admit: Take
    # Keeps a waiting client's connection alive, without blocking.
    tend: Callable[[socket.socket], None]


class Ticket(NamedTuple):
    """What a replica claims a door's clients with."""

    # A Unix socket's name, or the host and port of a relay.
    address: str | tuple[str, int]
    secret: bytes
    replica: int = 0

    async def claim(self, is_rival: bool = False) -> socket.socket | None:
        """A socket that leads to a client, or None if there is no client.

        A rival to the replica's present client is not waited for, and is only one that no other replica could take.
        """
        loop, is_relayed = asyncio.get_running_loop(), isinstance(self.address, tuple)
        with contextlib.ExitStack() as stack:
            channel = stack.enter_context(socket.socket(socket.AF_INET if is_relayed else socket.AF_UNIX))
            channel.setblocking(False)
            await loop.sock_connect(channel, self.address)
            await loop.sock_sendall(
                channel, self.secret + self.replica.to_bytes(_SEAT_BYTES) + (_YES if is_rival else _NO)
            )
            await _readable(channel)
            answer, handed, *_ = socket.recv_fds(channel, 1, 1, socket.MSG_CMSG_CLOEXEC)
            if not answer:
                raise ConnectionFault("the process that listens for clients is gone")
            if answer == _NO:
                return None
            if is_relayed:
                stack.pop_all()
                return channel
            client = socket.socket(fileno=handed[0])
            client.set_inheritable(False)
            return client


class Door:
    """A bound address with its waiting clients. A process has one for each address: use `Door.at`."""

    _bound: ClassVar[dict[tuple[str, int], Door]] = {}

    def __init__(self, host: str, port: int, doorman: Doorman) -> None:
        self._key, self._doorman = (host, port), doorman
        # How many replicas the run has, and those whose latest claim has got a client.
        self.replicas, self._seated = 0, set[bytes]()
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            front = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise GymwireError(
                f"Cannot listen at {host}:{port}: {error.strerror.partition(' (')[0] if error.strerror else error}. "
                "Change env.connection.url."
            ) from None
        self.address = f"{f'[{host}]' if ':' in host else host}:{front.getsockname()[1]}"
        self._waiting, self._arrival = deque[socket.socket](), asyncio.Event()
        self._listeners, self._tasks, self._logged = list[socket.socket](), set[asyncio.Task[None]](), set[str]()
        self.ticket = Ticket(f"\0gymwire-door-{secrets.token_hex(8)}", secrets.token_bytes(_SECRET_BYTES))
        self._serve(front, self._take_client)
        claims = socket.create_server(self.ticket.address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        self._serve(claims, self._take_claim)
        self._run(self._tend_waiting)

    @classmethod
    def at(cls, host: str, port: int, doorman: Doorman) -> Door:
        door = cls._bound[host, port] = cls._bound.get((host, port)) or cls(host, port, doorman)
        door.appoint(doorman)
        return door

    @property
    def url(self) -> str:
        return f"{self._doorman.scheme}://{self.address}"

    def appoint(self, doorman: Doorman) -> None:
        """Those who were let in under other rules are sent away."""
        if doorman[:2] != self._doorman[:2]:
            self._doorman, waiting, self._waiting = doorman, self._waiting, deque()
            while waiting:
                waiting.popleft().close()

    def relay_from(self, host: str) -> Ticket:
        """A ticket for replicas on other machines, which reach this one at `host`."""
        claims = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        self._serve(claims, self._take_claim)
        return self.ticket._replace(address=claims.getsockname())

    def close(self) -> None:
        async def end() -> None:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            for each in (*self._listeners, *self._waiting):
                each.close()

        if self._bound.get(self._key) is self:
            del self._bound[self._key]
            wait(end(), GREETING_S)

    def _serve(self, listener: socket.socket, take: Take) -> None:
        async def accept() -> None:
            while True:
                try:
                    await _readable(listener)
                    accepted, _ = listener.accept()
                except OSError:
                    # Such as no file descriptor being left.
                    await asyncio.sleep(0.1)
                else:
                    self._start(handle(accepted))

        async def handle(accepted: socket.socket) -> None:
            with accepted, contextlib.suppress(OSError):
                accepted.setblocking(False)
                await take(accepted)

        listener.setblocking(False)
        self._listeners.append(listener)
        self._run(accept)

    def _run(self, work: Callable[[], Awaitable[None]]) -> None:
        """`_start`, from any thread."""

        async def begin() -> None:
            self._start(work())

        spawn(begin())

    def _start(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _tend_waiting(self) -> None:
        while True:
            await asyncio.sleep(TEND_EVERY_S)
            for client in list(self._waiting):
                with contextlib.suppress(OSError):
                    self._doorman.tend(client)

    async def _take_client(self, client: socket.socket) -> None:
        try:
            async with asyncio.timeout(GREETING_S):
                await self._doorman.admit(client)
            if len(self._waiting) >= MAX_WAITING_CLIENTS:
                self._waiting = deque(filter(_is_still_there, self._waiting))
            if len(self._waiting) >= MAX_WAITING_CLIENTS:
                raise TurnedAway(f"{MAX_WAITING_CLIENTS:,} others are waiting already")
        except TurnedAway as reason:
            if str(reason) not in self._logged and len(self._logged) < MAX_REASONS_LOGGED:
                self._logged.add(str(reason))
                log.warning(f"A client was turned away: {reason}.")
        else:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._waiting.append(client.dup())
            self._arrival.set()

    async def _take_claim(self, channel: socket.socket) -> None:
        async with asyncio.timeout(GREETING_S):
            claim = await asyncio.get_running_loop().sock_recv(channel, _SECRET_BYTES + _SEAT_BYTES + 1)
        if not hmac.compare_digest(claim[:_SECRET_BYTES], self.ticket.secret):
            return
        replica, is_rival, client = claim[_SECRET_BYTES:-1], claim.endswith(_YES), None
        if not is_rival:
            self._seated.discard(replica)
            client = await self._next_client(CLAIM_S)
        elif len(self._seated) >= self.replicas:
            client = await self._next_client(0)
        if not client:
            channel.send(_NO)
            return
        self._seated.add(replica)
        is_relayed = channel.family != socket.AF_UNIX
        try:
            if not _is_still_there(channel):
                raise ConnectionResetError
            socket.send_fds(channel, [_YES], [] if is_relayed else [client.fileno()])
        except OSError:
            self._waiting.appendleft(client)
            self._arrival.set()
            return
        with client:
            if is_relayed:
                await _relay(client, channel)

    async def _next_client(self, wait_s: float) -> socket.socket | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while True:
                    while self._waiting:
                        if _is_still_there(client := self._waiting.popleft()):
                            return client
                    self._arrival.clear()
                    await self._arrival.wait()
        return None


def _is_still_there(peer: socket.socket) -> bool:
    """If the other side has hung up, the socket is closed too."""
    poller = select.poll()
    poller.register(peer, select.POLLRDHUP)
    if has_hung_up := bool(poller.poll(0)):
        peer.close()
    return not has_hung_up


async def _readable(source: socket.socket) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(source.fileno(), event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(source.fileno())


async def _relay(client: socket.socket, channel: socket.socket) -> None:
    """Until either side ends."""
    loop = asyncio.get_running_loop()
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def copy(source: socket.socket, target: socket.socket) -> None:
        while data := await loop.sock_recv(source, 2**16):
            await loop.sock_sendall(target, data)
        raise ConnectionResetError

    with contextlib.suppress(OSError):
        async with asyncio.TaskGroup() as group:
            group.create_task(copy(client, channel))
            group.create_task(copy(channel, client))
