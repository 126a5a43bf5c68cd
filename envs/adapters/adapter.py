"""A typed Env as a `gymnasium.Env`."""

import asyncio
import contextlib
import functools
import inspect
import math
import os
import sys
import warnings
from collections.abc import Awaitable, Callable
from numbers import Real
from typing import Any, Self

import gymnasium
import numpy as np

from ..connections.base import JsonConnection, UnaskedFrame
from ..connections.deadline import RecurringDeadline
from ..connections.lines import ProcessConnection
from ..connections.pairing import QUIET_S, Pairing
from ..env import Env
from ..errors import FAULTS, ConnectionFault, GymwireError, IllegalAction, ProtocolError, as_fault, brief
from ..imports import names_in
from ..loop import wait
from ..messages import Action, Frame, Observe
from ..outcomes import flag, refuse_near_misses
from ..signatures import signature
from ..spaces.schema import schema_of

CONNECT_TIMEOUT_S = 10
MAX_REMEMBERED_FRAMES = 256
MAX_COMPARED_MASKS = 5000
# Dozens of programs that start at once starve each other past their deadlines, so they take turns.
_STARTING_PROGRAMS = asyncio.Semaphore(max(os.cpu_count() or 1, 4))


class ConnectedEnv(gymnasium.Env):
    """A typed Env as a `gymnasium.Env`. It connects at the first `reset`, and at the first after a `ConnectionFault`.

    `step` takes a member of the action space or a typed Action. `observe` is the latest typed message. If the Env has
    `legal_actions`, this has `action_masks()`, and `step` raises `IllegalAction` rather than send another.
    """

    def __init__(self, env: Env, timeout_s: float | None = None) -> None:
        _check_methods(env)
        self.env = env
        self.timeout_s = timeout_s or env.timeout_s
        self.schema = schema_of(type(env))
        self.observation_space, self.action_space = self.schema.spaces()
        self.observe: Observe | None = None
        self._encode = self.schema.episode_encoder()
        self._reward = _hook(env, "reward")
        self._terminated = _hook(env, "terminated")
        self._truncated = _hook(env, "truncated")
        self.has_reward = self._reward is not None
        self._mask: np.ndarray | None = None
        # Whether `legal_actions` has been seen to depend on more than the message and the constructor's arguments.
        self.has_stateful_mask, self._comparisons_left = False, 0
        if _hook(env, "legal_actions"):
            self.action_masks = self._legal_mask
        # Whether a connection of the user's may be read early, to find a frame that nobody asked for.
        self.reads_early = False
        # Whether another Env object could go on with this one's connection.
        self.is_separable = True
        self._connected = False
        self._deadline = RecurringDeadline()
        self._pairing: Pairing | None = None
        self._seen_quiet = False
        self._unasked: UnaskedFrame | None = None
        # The attributes that `Env.connect` has assigned.
        self._session_names: set[str] = set()
        # The tag and keys of each kind of frame that has been searched for near misses.
        self._checked_keys: set[tuple[str, ...]] = set()
        for problem in self.schema.unobservable:
            warnings.warn(f"{problem} It is left out of the observation.", stacklevel=2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        frame = wait(self._first_frame(seed))
        self._encode = self.schema.episode_encoder()
        return self._read(frame)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._connected:
            raise gymnasium.error.ResetNeeded("There is no episode to step in. Call reset() first.")
        message = action if isinstance(action, Action) else self.schema.decode(action)
        if self.schema.moves and not self.schema.moves.allows(self._legal_mask(), message):
            raise IllegalAction(
                f"{brief(message)} is not among the legal_actions for {brief(self.observe)}. "
                "A wrapper that repeats or changes actions must keep to them too."
            )
        frame = wait(self._guarded(self.env.step, message))
        observation, info = self._read(frame)
        if (keys := (frame["observe_type"], *frame)) not in self._checked_keys:
            refuse_near_misses(frame, self.env)
            if len(self._checked_keys) < MAX_REMEMBERED_FRAMES:
                self._checked_keys.add(keys)
        reward = self._reward(self.observe, message) if self._reward else frame.get("reward", 0.0)
        if not (isinstance(reward, float | int | Real) and math.isfinite(reward)):
            raise ProtocolError(f"The reward must be a finite number, not {brief(reward)}.")
        terminated = bool(self._terminated(self.observe)) if self._terminated else flag(frame, "terminated")
        truncated = bool(self._truncated(self.observe)) if self._truncated else flag(frame, "truncated")
        return observation, float(reward), terminated, truncated, info

    def close(self) -> None:
        async def disconnect() -> None:
            self._disconnect()

        if self._connected:
            wait(disconnect(), self.timeout_s)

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

    def compare_legal_actions_with(self, build: Callable[[], Env]) -> None:
        """Find out whether an Env that has seen no episode, as a loaded policy's has not, allows the same actions."""
        self._unconnected_env, self._comparisons_left = functools.cache(build), MAX_COMPARED_MASKS

    def take_connection(self, other: Self) -> None:
        """Go on with another's open connection, and with all that its Env's `connect` has set. Call `reset` next."""
        if other._connected:
            for name in other._session_names & vars(other.env).keys():
                setattr(self.env, name, getattr(other.env, name))
            self._session_names, self._pairing, other._pairing = other._session_names, other._pairing, None
            self._connected, self._seen_quiet, other._connected = True, True, False

    def _legal_mask(self) -> np.ndarray:
        if self.observe is None:
            raise gymnasium.error.ResetNeeded("There is no episode to act in. Call reset() first.")
        if self._mask is None:
            self._mask = self.schema.mask(self.env, self.observe)
            if self._comparisons_left:
                self._compare_mask(self._mask, self.observe)
        return self._mask.copy()

    def _compare_mask(self, mask: np.ndarray, observe: Observe) -> None:
        self._comparisons_left -= 1
        with contextlib.suppress(Exception):
            if np.array_equal(mask, self.schema.mask(self._unconnected_env(), observe)):
                return
        self.has_stateful_mask, self._comparisons_left = True, 0

    def _read(self, frame: Frame) -> tuple[Any, dict[str, Any]]:
        self.observe, self._mask = self.env.parse(frame), None
        if "done" in frame and not self._terminated:
            raise ProtocolError(
                'A frame has the key "done", which does not say why the episode ended. Send "terminated" (it is over) '
                f'or "truncated" (it ran out of time), or define {type(self.env).__name__}.terminated(self, observe).'
            )
        info = frame.get("info") or {}
        if not isinstance(info, dict):
            raise ProtocolError(f'A frame\'s "info" must be an object, not {brief(info)}.')
        self.has_reward = self.has_reward or "reward" in frame
        return self._encode(self.observe), dict(info)

    async def _first_frame(self, seed: int | None) -> Frame:
        starts_a_program = not self._connected and isinstance(self.env.connection, ProcessConnection)
        async with _STARTING_PROGRAMS if starts_a_program else contextlib.nullcontext():
            return await self._guarded(self.env.reset, seed, starts=True)

    async def _guarded(self, request: Callable[[Any], Awaitable[Frame]], argument: Any, starts: bool = False) -> Frame:
        try:
            pairing = self._pairing or await self._connect()
            if pairing.has_frame():
                await pairing.confirm(self.timeout_s)
            if pairing.has_spoilt_episode and not starts:
                raise ConnectionFault(f"{self.env.connection} answers unasked. Give it queues_frames = False")
            pairing.has_spoilt_episode = False
            pairing.asking()
            with self._deadline.after(self.timeout_s):
                frame = await request(argument)
            pairing.answered(is_reset=starts)
            if not self._seen_quiet:
                await pairing.confirm_first(self.timeout_s)
                self._seen_quiet = True
        except BaseException as error:
            if isinstance(error, TimeoutError) and self._pairing and self._pairing.was_read_early:
                advice = "If its read must never come before a send, give the class queues_frames = False"
                error.args = (f"no reply within {self.timeout_s:g} s, after an early read. {advice}",)
            # A late reply would be paired with the next action, so a connection that failed is never reused.
            self._disconnect()
            if isinstance(error, UnaskedFrame):
                self._unasked = error
            if isinstance(error, FAULTS) and not isinstance(error, ConnectionFault):
                raise as_fault(error, self.timeout_s) from error
            raise
        return await self._guarded(request, argument, starts) if pairing.has_spoilt_episode else frame

    async def _connect(self) -> Pairing:
        self._connected, before, references = True, dict(vars(self.env)), sys.getrefcount(self.env)
        # A wrong address should fail soon, unless the user has asked for more patience than the default.
        timeout_s = self.timeout_s if self.timeout_s > Env.timeout_s else min(self.timeout_s, CONNECT_TIMEOUT_S)
        try:
            async with asyncio.timeout(timeout_s):
                await self.env.connect()
        except FAULTS as error:
            reason = as_fault(error, timeout_s)
            raise ConnectionFault(f"could not connect to {self.env.connection}: {reason}", "unreachable") from error
        # A task or a callback that `connect` has left behind would go on serving this very object.
        self.is_separable = self.is_separable and sys.getrefcount(self.env) <= references
        self._session_names = _assigned_by_connect(self.env, before)
        if not self._seen_quiet and isinstance(self.env.connection, JsonConnection):
            await asyncio.sleep(QUIET_S)
        may_skip = type(self.env).step is not Env.step or type(self.env).exchange is not Env.exchange
        self._pairing = Pairing(self.env.connection, self.reads_early, may_skip)
        return self._pairing

    def _disconnect(self) -> None:
        if self._pairing:
            self._pairing.close()
            self.reads_early, self._pairing = self.reads_early and not self._pairing.makes_frames_up, None
        if self._connected:
            self._connected = False
            # A connection that never opened may not be able to close, and that must not hide why it failed.
            with contextlib.suppress(AttributeError, *FAULTS):
                self.env.close()


def _calls(env: Env, name: str) -> bool:
    methods = inspect.getmembers(type(env), inspect.isfunction)
    return any(name in names_in(inspect.unwrap(method).__code__) for _, method in methods)


def _check_methods(env: Env) -> None:
    if not hasattr(env, "connection"):
        raise GymwireError(f"{type(env).__name__}.__init__ must call super().__init__(connection_info).")
    if _hook(env, "done") and not (_hook(env, "terminated") or _calls(env, "done")) and type(env).step is Env.step:
        raise GymwireError(
            f"{type(env).__name__}.done would never be called. Name it terminated (the episode is over) "
            "or truncated (it ran out of time)."
        )
    if legal_actions := _hook(env, "legal_actions"):
        try:
            signature(legal_actions).bind(None)
        except TypeError:
            raise GymwireError(f"Declare {type(env).__name__}.legal_actions as legal_actions(self, observe).") from None
    for owner, names in ((env, ("connect", "reset", "step")), (env.connection, ("connect", "read", "send"))):
        _hook(owner, "close")
        for name in names:
            method = getattr(owner, name)
            if not any(map(inspect.iscoroutinefunction, (method, inspect.unwrap(method)))):
                raise GymwireError(f"{type(owner).__name__}.{name} must be declared with async def.")


def _hook(owner: object, name: str) -> Callable[..., Any] | None:
    hook = getattr(owner, name, None)
    if inspect.iscoroutinefunction(hook):
        raise GymwireError(f"{type(owner).__name__}.{name} must be a plain method, not an async one.")
    return hook if callable(hook) else None


def _assigned_by_connect(env: Env, before: dict[str, Any]) -> set[str]:
    """The code is read too, since a counter that `connect` sets to the 0 that it already held shows no change."""
    methods = [vars(ancestor)["connect"] for ancestor in type(env).__mro__ if "connect" in vars(ancestor)]
    written = {name for method in methods for name in names_in(inspect.unwrap(method).__code__, "STORE_ATTR")}
    return written | {name for name, value in vars(env).items() if name not in before or before[name] is not value}
