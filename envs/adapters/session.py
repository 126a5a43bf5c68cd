"""An Env's connection over time: opened when it is needed, watched during each request, and dropped when one fails."""

import asyncio
import contextlib
import inspect
import logging
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any, Self

from ..connections.base import JsonConnection, UnaskedFrame
from ..connections.deadline import RecurringDeadline
from ..connections.feed import FrameFeed
from ..connections.pairing import QUIET_S, Pairing
from ..connections.process import ProcessConnection
from ..env import Env, has_own
from ..errors import FAULTS, ConnectionFault, EpisodeRestarted, NoClient, ProtocolError, as_fault
from ..imports import names_in
from ..loop import wait
from .hooks import check_methods

CONNECT_TIMEOUT_S = 10
# How long the last words may take, and how long the connection stays open after them, for the outside to read them.
LET_GO_S, LINGER_S = 1, 0.1
# Dozens of programs that start at once starve each other past their deadlines, so they take turns.
_STARTING_PROGRAMS = asyncio.Semaphore(max(os.cpu_count() or 1, 4))

log = logging.getLogger(__name__)


class Session:
    """The owner of an Env's connection. With `period_s`, frames come unasked, and `feed` holds them."""

    def __init__(self, env: Env, timeout_s: float | None = None, period_s: float | None = None) -> None:
        check_methods(env)
        self.env, self._period_s = env, period_s
        self.timeout_s = (timeout_s or env.timeout_s) + (period_s or 0)
        # Whether a connection of the user's may be read early, to find a frame that nobody asked for.
        self.reads_early = False
        # Whether a listening connection waits the whole timeout for a client, and not just a moment.
        self.awaits_client = True
        # Whether another Env object could go on with this one's connection.
        self.is_separable = True
        self.is_open = False
        # Whether an episode has begun on the latest connection. The adapter sets it.
        self.has_begun = False
        self.feed: FrameFeed | None = None
        # In real time, when the next request should be sent. None while no world is waiting for one.
        self.due_at: float | None = None
        self._deadline = RecurringDeadline()
        self._pairing: Pairing | None = None
        self._seen_quiet = False
        self._unasked: UnaskedFrame | None = None
        # The attributes that `Env.connect` has assigned.
        self._assigned: set[str] = set()

    def introduce(self) -> Any:
        """Connect, and return what the outside has published."""

        async def connect() -> None:
            try:
                await self._connect()
            except BaseException:
                await self._disconnect()
                raise

        wait(connect())
        return self.env.published

    async def start[T](self, begin: Callable[[int | None], Awaitable[T]], seed: int | None) -> T:
        """The request that begins an episode."""
        starts_a_program = not self.is_open and isinstance(self.env.connection, ProcessConnection)
        async with _STARTING_PROGRAMS if starts_a_program else contextlib.nullcontext():
            return await self.request(begin, seed, starts=True)

    async def request[T](self, exchange: Callable[[Any], Awaitable[T]], argument: Any, starts: bool = False) -> T:
        """`exchange(argument)`, under the deadline. Every failure of the outside is raised as a `ConnectionFault`."""
        try:
            pairing = self._pairing or await self._connect()
            if pairing.has_frame():
                await pairing.confirm(self.timeout_s)
            if pairing.has_spoilt_episode and not starts:
                raise ConnectionFault(f"{self.env.connection} answers unasked. Give it queues_frames = False")
            pairing.has_spoilt_episode = False
            pairing.asking()
            with self._deadline.after(self.timeout_s):
                reply = await exchange(argument)
            pairing.answered(is_reset=starts)
            if not self._seen_quiet:
                await pairing.confirm_first(self.timeout_s)
                self._seen_quiet = True
        except EpisodeRestarted:
            raise
        except BaseException as error:
            if isinstance(error, TimeoutError) and self._pairing and self._pairing.was_read_early:
                advice = "If its read must never come before a send, give the class queues_frames = False"
                error.args = (f"no reply within {self.timeout_s:g} s, after an early read. {advice}",)
            # A late reply would be paired with the next action, so a connection that failed is never reused.
            await self._disconnect()
            if isinstance(error, UnaskedFrame):
                self._unasked = error
            if isinstance(error, FAULTS) and not isinstance(error, ConnectionFault):
                raise as_fault(error, self.timeout_s) from error
            raise
        return await self.request(exchange, argument, starts) if pairing.has_spoilt_episode else reply

    def close(self) -> None:
        if self.is_open:
            wait(self._disconnect(), self.timeout_s + LET_GO_S + LINGER_S)

    def confirm_pairing(self, quiet_s: float = QUIET_S) -> bool:
        """Wait until it is clear that each reply so far has answered its own request, or raise `UnaskedFrame`.

        Returns False if the other side has hung up, so that it can no longer be told.
        """
        if self._unasked:
            raise self._unasked
        try:
            return not self._pairing or wait(self._pairing.confirm(self.timeout_s, quiet_s))
        except UnaskedFrame as error:
            self._unasked = error
            raise

    def is_seen_in_step(self) -> bool:
        """While it waits for the outside: whether that wait alone has shown what `confirm_pairing` would."""
        return not self._unasked and (not self._pairing or self._pairing.has_waited_in_silence(self.timeout_s))

    def take_over(self, other: Self) -> None:
        """Go on with another's open connection, and with all that its Env's `connect` has set."""
        if other.is_open:
            for name in other._assigned & vars(other.env).keys():
                setattr(self.env, name, getattr(other.env, name))
            self._assigned, self._pairing, self.feed = other._assigned, other._pairing, other.feed
            self.is_open, self.has_begun, self._seen_quiet = True, other.has_begun, other._seen_quiet
            self.due_at = other.due_at
            other.is_open, other._pairing, other.feed = False, None, None

    async def _connect(self) -> Pairing:
        env = self.env
        self.is_open, self.has_begun, before, references = True, False, dict(vars(env)), sys.getrefcount(env)
        await self._reach_outside()
        # A task or a callback that `connect` has left behind would go on serving this very object.
        self.is_separable = self.is_separable and sys.getrefcount(env) <= references
        self._assigned = _assigned_by_connect(env, before)
        if type(env).published not in (None, env.published):
            raise ProtocolError(f"{env.connection} publishes other messages than those that this run began with.")
        may_skip = has_own(type(env), "step") or has_own(type(env), "exchange")
        pairing = Pairing(env.connection, self.reads_early, may_skip, applies=not self._period_s)
        self._pairing, self.feed = pairing, FrameFeed(env.connection) if self._period_s else None
        # Time for a greeting to come, or for the frames that a real-time client has sent while it waited.
        if self.feed or (not self._seen_quiet and isinstance(env.connection, JsonConnection)):
            await asyncio.sleep(QUIET_S)
        return pairing

    async def _reach_outside(self) -> None:
        # A wrong address should fail soon, unless the user has asked for more patience than the default.
        is_patient = self.timeout_s > Env.timeout_s + (self._period_s or 0)
        listens = getattr(self.env.connection, "listens", False)
        timeout_s = self.timeout_s if is_patient or listens else min(self.timeout_s, CONNECT_TIMEOUT_S)
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + timeout_s * self.awaits_client
        while True:
            try:
                async with asyncio.timeout(timeout_s + listens):
                    return await self.env.connect()
            except NoClient:
                if loop.time() >= give_up_at:
                    raise
            except FAULTS as error:
                reason = as_fault(error, timeout_s)
                raise ConnectionFault(f"could not connect to {self.env.connection}: {reason}", "unreachable") from error

    async def _disconnect(self) -> None:
        pairing, feed, was_open = self._pairing, self.feed, self.is_open
        self._pairing, self.feed, self.is_open = None, None, False
        # The next client is another world.
        self.due_at = None if getattr(self.env.connection, "listens", False) else self.due_at
        try:
            if feed:
                await feed.close()
            if pairing:
                pairing.close()
                self.reads_early = self.reads_early and not pairing.makes_frames_up
                if hasattr(self.env, "safe_action") or has_own(type(self.env), "let_go"):
                    await self._let_go()
        finally:
            if was_open:
                # A connection that never opened may not be able to close, and that must not hide why it failed.
                with contextlib.suppress(AttributeError, *FAULTS):
                    self.env.close()

    async def _let_go(self) -> None:
        connection = self.env.connection
        try:
            async with asyncio.timeout(LET_GO_S):
                await connection.recover()
                # `exchange` would refuse to send while frames lie unread.
                while connection.unread:
                    with contextlib.suppress(ConnectionFault, ProtocolError):
                        await connection.read()
                await self.env.let_go()
        except (*FAULTS, ProtocolError):
            pass
        except Exception as error:
            log.warning(f"{type(self.env).__name__} could not send its last action: {error!r}")
        await asyncio.sleep(LINGER_S)


def _assigned_by_connect(env: Env, before: dict[str, Any]) -> set[str]:
    """The code is read too, since a counter that `connect` sets to the 0 that it already held shows no change."""
    methods = [vars(ancestor)["connect"] for ancestor in type(env).__mro__ if "connect" in vars(ancestor)]
    written = {name for method in methods for name in names_in(inspect.unwrap(method).__code__, "STORE_ATTR")}
    return written | {name for name, value in vars(env).items() if name not in before or before[name] is not value}
