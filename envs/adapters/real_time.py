"""A typed Env whose world does not wait, as a `gymnasium.Env` with one step in each period."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..connections.feed import FrameFeed
from ..env import Env, MultiAgentEnv, has_own
from ..errors import ConnectionFault, EpisodeRestarted, GymwireError, ProtocolError
from ..loop import wait
from ..messages import Action, Frame
from ..outcomes import flag
from .adapter import ConnectedEnv
from .hooks import hook_of

# A new connection's first reset waits this long, or this many periods, to learn whether the outside has episodes.
GRACE_S, GRACE_PERIODS = 1, 3
# A world may restart by itself just before our reset reaches it. Then its answer comes within so many steps.
RACE_STEPS = 2
MAX_RESTARTS_IN_A_ROW = 100


class Beat(NamedTuple):
    """How punctual one request was."""

    # The whole periods that had passed without one.
    missed: int
    # For an action, the time since the frame that it answers had arrived.
    frame_age_s: float | None = None


class RealTimeEnv(ConnectedEnv):
    """An env whose step sends the action, waits for the end of the period, and takes the newest frame.

    The reward is that of all frames since the last step. An ending or a new episode ends the step at once. If no frame
    came before the new episode, the step has no result, and raises `EpisodeRestarted`.
    """

    def __init__(self, env: Env, timeout_s: float | None, period_s: float) -> None:
        check_real_time(type(env))
        super().__init__(env, timeout_s, period_s)
        self.period_s = period_s
        self.on_beat: Callable[[Beat], None] = lambda _: None
        self._seen_at, self._restarts_in_a_row = 0.0, 0
        # The steps that this episode must still last before a restart counts as its end. None if it never does.
        self._steps_in_doubt: int | None = None

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return wait(self.session.request(self._play_period, self._message(action)))

    def rest(self) -> None:
        """No action will follow for a while, so the world gets the Env's safe one."""
        if self.session.feed and (safe_action := hook_of(self.env, "safe_action")):
            with contextlib.suppress(ConnectionFault):
                wait(self.session.request(self.env.connection.send, safe_action().to_frame()))
        self.session.due_at = None

    def _first_frame(self, seed: int | None) -> Frame:
        return wait(self.session.start(self._begin, seed))

    async def _begin(self, seed: int | None) -> Frame:
        feed, session = self._feed(), self.session
        self.on_beat(Beat(self._take_missed()))
        is_asked = seed is not None or not self._has_just_restarted(feed)
        if is_asked:
            feed.clear()
            await self.env.connection.send({"action_type": "env.reset", "seed": seed})
        frame = await self._await_start(feed)
        self._steps_in_doubt = RACE_STEPS * is_asked if _is_first(frame) else None
        session.due_at = session.due_at and time.monotonic()
        return frame

    async def _await_start(self, feed: FrameFeed) -> Frame:
        """A first frame or, from an outside that marks none, the newest that is no ending."""
        grace_ends_at, newest = time.monotonic() + max(GRACE_S, GRACE_PERIODS * self.period_s), None
        while True:
            if await feed.peek(grace_ends_at if feed.marks_episodes is None else None):
                newest, self._seen_at = feed.arrivals.popleft()
                if _is_first(newest):
                    return newest
            if feed.marks_episodes is None and time.monotonic() >= grace_ends_at:
                feed.marks_episodes = False
            is_candidate = feed.marks_episodes is False and not feed.arrivals
            if is_candidate and newest is not None and not any(self._endings(newest, self._parse(newest)[0])):
                return newest

    async def _play_period(self, action: Action) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        feed, now = self._feed(), time.monotonic()
        if feed.has_overflowed:
            raise EpisodeRestarted
        await self.env.connection.send(action.to_frame())
        self.on_beat(Beat(self._take_missed(), now - self._seen_at))
        due_at = self.session.due_at = (self.session.due_at or now) + self.period_s

        seen, total, terminated, truncated = None, 0.0, False, False
        while not (terminated or truncated) and (arrival := await feed.peek(due_at if seen else None)):
            if _is_first(arrival.frame):
                if not seen or self._steps_in_doubt != 0:
                    raise self._restart()
                truncated = True
            else:
                frame, self._seen_at = feed.arrivals.popleft()
                seen = self._read(frame)
                reward, terminated, truncated = self._outcome(frame, self.observe, action)
                total += reward
        assert seen
        self._restarts_in_a_row = 0
        self._steps_in_doubt = self._steps_in_doubt and self._steps_in_doubt - 1
        return seen[0], total, terminated, truncated, seen[1]

    def _restart(self) -> Exception:
        self._restarts_in_a_row += 1
        if self._restarts_in_a_row < MAX_RESTARTS_IN_A_ROW:
            return EpisodeRestarted(is_whole=self._steps_in_doubt == 0)
        return ProtocolError(
            f'{MAX_RESTARTS_IN_A_ROW} episodes in a row have had no step. Send "first": true only when one begins.'
        )

    def _has_just_restarted(self, feed: FrameFeed) -> bool:
        """Whether the next frame begins an episode, and is no older than a period."""
        oldest = feed.arrivals[0] if feed.arrivals and not feed.has_overflowed else None
        return bool(oldest) and _is_first(oldest.frame) and time.monotonic() - oldest.at < self.period_s

    def _take_missed(self) -> int:
        """The whole periods by which a request is overdue. They are not counted again."""
        if self.session.due_at is None:
            return 0
        missed = max(int((time.monotonic() - self.session.due_at) / self.period_s), 0)
        self.session.due_at += missed * self.period_s
        return missed

    def _feed(self) -> FrameFeed:
        assert self.session.feed
        return self.session.feed


def check_real_time(env_class: type[Env]) -> None:
    name = env_class.__name__
    if issubclass(env_class, MultiAgentEnv):
        raise GymwireError(f"env.period_s is for a world with one agent, and {name} is a MultiAgentEnv.")
    for method in (each for each in ("reset", "step", "exchange") if has_own(env_class, each)):
        raise GymwireError(
            f"With env.period_s, frames do not answer requests, so {name}.{method} would never be called. "
            "Translate in the send and read of a Connection subclass."
        )


def _is_first(frame: Frame) -> bool:
    return isinstance(frame, dict) and flag(frame, "first")
