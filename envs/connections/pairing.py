"""Finding out whether a connection's replies still answer its requests.

Frames carry no serial number. But once an extra frame has been taken for a reply, the real reply to the latest request
is still on its way. So a connection that stays silent for longer than a reply takes is in step.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from ..messages import Frame
from .base import Connection, JsonConnection, UnaskedFrame
from .early_read import EarlyRead

# The silence that is asked for, on top of twice the slowest recent reply.
QUIET_S = 0.1
# A `read` that answers this often without a request, or for this long, makes frames up and has no queue to shift.
ENDLESS_READS, ENDLESS_S = 32, 2
# After this many steps, a reply that is still on its way is not a reset's, which may be much slower.
STEPS_PAST_RESET = 8


@dataclass
class _SlowestReply:
    """The longest wait since the last confirmation, and before that one."""

    latest_s: float = 0
    earlier_s: float = 0


class Pairing:
    """The evidence that one open connection gives one reply for each request.

    It stands in for the connection's `send` and `read`. A bundled connection shows what has arrived, and with
    `reads_early`, any other is asked. An Env that `may_skip` frames decides for itself what a reply is.
    """

    def __init__(self, connection: Connection, reads_early: bool, may_skip: bool, applies: bool = True) -> None:
        self._connection, self._may_skip = connection, may_skip
        self._inbox = connection if isinstance(connection, JsonConnection) else None
        self._send, self._early = connection.send, EarlyRead(connection.read)
        connection.send, connection.read = self._counted_send, self._counted_read
        # False once it is clear that this protocol is not one frame for one request.
        self._applies = applies and connection.queues_frames and (bool(self._inbox) or reads_early)
        self.makes_frames_up = False
        # Reading early may have moved the world of such a connection on, so its episode must start again.
        self.has_spoilt_episode = False
        # Since the latest reply.
        self.was_read_early = False
        self._surplus_reads, self._reply = 0, None
        self._step_times, self._reset_times = _SlowestReply(), _SlowestReply()
        self._asked_at, self._steps_since_reset = 0.0, 0
        # None while nothing has been read since the last confirmation.
        self._answered_at: float | None = None

    def asking(self) -> None:
        self._surplus_reads, self._asked_at = 0, time.monotonic()

    def answered(self, is_reset: bool) -> None:
        self._answered_at, self.was_read_early = time.monotonic(), False
        times = self._reset_times if is_reset else self._step_times
        times.latest_s = max(times.latest_s, self._answered_at - self._asked_at)
        self._steps_since_reset = 0 if is_reset else self._steps_since_reset + 1
        # A reset may read a greeting too.
        if self._surplus_reads and not is_reset:
            self._applies = False

    def has_frame(self) -> bool:
        """Whether a frame is waiting that nobody asked for."""
        return self._applies and bool(self._connection.unread or self._early.frames())

    async def confirm_first(self, timeout_s: float) -> None:
        """A greeting that came late was just taken for the first reply. If so, the real one arrives now."""
        if self._inbox:
            # The first reply may have waited for a program to start, and says nothing about the later ones.
            self._reset_times.latest_s = 0.0
        await self.confirm(timeout_s)
        self._reset_times.earlier_s = 0.0

    def has_waited_in_silence(self, timeout_s: float) -> bool:
        """Whether the request that is under way has gone unanswered for as long as `confirm` would wait."""
        if not self._applies or self._answered_at is None:
            return True
        is_unanswered = self._surplus_reads < 0 and not self.has_frame()
        return is_unanswered and time.monotonic() - self._answered_at > self._silence_s(timeout_s, QUIET_S)

    async def confirm(self, timeout_s: float, quiet_s: float = QUIET_S) -> bool:
        """Wait for the silence, or raise `UnaskedFrame`. Returns False if the other side has hung up instead."""
        if not self._applies or self._surplus_reads < 0:
            return True
        silence_s = self._silence_s(timeout_s, quiet_s)
        if self._answered_at is not None:
            remaining_s = max(self._answered_at + silence_s - time.monotonic(), 0.01)
            await (asyncio.sleep(remaining_s) if self._inbox else self._early.wait(remaining_s))
            self.was_read_early = not self._inbox
            self._answered_at = None
            for times in (self._step_times, self._reset_times):
                times.earlier_s, times.latest_s = times.latest_s, 0.0
        if self.has_frame():
            await self._judge((self._early.frames() or self._connection.unread)[0], silence_s)
        return not (self._inbox.has_failed() if self._inbox else self._early.has_failed)

    def close(self) -> None:
        self._early.cancel()

    def _silence_s(self, timeout_s: float, quiet_s: float) -> float:
        kinds = [self._step_times] + [self._reset_times] * (self._steps_since_reset < STEPS_PAST_RESET)
        return min(quiet_s + 2 * max(max(times.latest_s, times.earlier_s) for times in kinds), timeout_s)

    async def _counted_send(self, data: Frame) -> None:
        self._surplus_reads -= 1
        await self._send(data)

    async def _counted_read(self) -> Frame:
        self._reply = await self._early.read()
        self._surplus_reads += 1
        return self._reply

    async def _judge(self, frame: Any, silence_s: float) -> None:
        if self._may_skip and not _looks_like(frame, self._reply):
            self._applies = False
        elif self._inbox or not await self._answers_endlessly(silence_s):
            raise UnaskedFrame.on(self._connection, frame)
        else:
            self._applies, self.makes_frames_up, self.has_spoilt_episode = False, True, True

    async def _answers_endlessly(self, silence_s: float) -> bool:
        deadline = time.monotonic() + max(ENDLESS_S, 2 * silence_s)
        for _ in range(ENDLESS_READS):
            if not self._early.frames():
                return False
            await self._early.read()
            if time.monotonic() > deadline:
                return True
            await self._early.wait(silence_s)
        self._early.cancel()
        return True


def _looks_like(frame: Any, reply: Any) -> bool:
    """A heartbeat or a log line does not."""
    if isinstance(frame, bytes):
        with contextlib.suppress(ValueError):
            frame = from_json(frame)
    if not (isinstance(frame, dict) and isinstance(reply, dict)):
        return type(frame) is type(reply)
    return frame.get("observe_type") == reply.get("observe_type") and 2 * len(frame.keys() & reply) > len(reply)
