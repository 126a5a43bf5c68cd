"""A typed Env as a `gymnasium.Env`."""

import asyncio
import contextlib
import inspect
import math
import os
import warnings
from collections.abc import Awaitable, Callable
from numbers import Real
from typing import Any

import gymnasium

from .connections.base import JsonConnection
from .connections.lines import ProcessConnection
from .env import Env
from .errors import FAULTS, ConnectionFault, GymwireError, ProtocolError, as_fault, brief
from .imports import names_in
from .loop import wait
from .messages import Action, Frame, Observe
from .spaces.schema import schema_of

CONNECT_TIMEOUT_S = 10
# How long a new connection is watched for frames that nobody asked for.
QUIET_S = 0.1
# Dozens of programs that start at once starve each other past their deadlines, so they take turns.
_STARTING_PROGRAMS = asyncio.Semaphore(max(os.cpu_count() or 1, 4))


class ConnectedEnv(gymnasium.Env):
    """Connects at the first `reset`, and again at the first one after a `ConnectionFault`.

    `step` takes a member of the action space or a typed Action. `observe` is the latest typed message.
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
        self._connected = False
        self._seen_quiet = False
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
        frame = wait(self._guarded(self.env.step, message))
        observation, info = self._read(frame)
        reward = self._reward(self.observe, message) if self._reward else frame.get("reward", 0.0)
        if not (isinstance(reward, float | int | Real) and math.isfinite(reward)):
            raise ProtocolError(f"The reward must be a finite number, not {brief(reward)}.")
        terminated = bool(self._terminated(self.observe)) if self._terminated else _flag(frame, "terminated")
        truncated = bool(self._truncated(self.observe)) if self._truncated else _flag(frame, "truncated")
        return observation, float(reward), terminated, truncated, info

    def close(self) -> None:
        async def disconnect() -> None:
            self._disconnect()

        if self._connected:
            wait(disconnect(), self.timeout_s)

    def refuse_unasked(self) -> None:
        """An Env with a `step` of its own may expect several frames for one action."""
        if self.env.connection.unread and type(self.env).step is Env.step:
            raise self.env.connection.unasked()

    def _read(self, frame: Frame) -> tuple[Any, dict[str, Any]]:
        self.observe = self.env.parse(frame)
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
            return await self._guarded(self.env.reset, seed)

    async def _guarded(self, request: Callable[[Any], Awaitable[Frame]], argument: Any) -> Frame:
        try:
            if not self._connected:
                await self._connect()
            async with asyncio.timeout(self.timeout_s):
                frame = await request(argument)
            if not self._seen_quiet:
                await self._expect_silence()
            return frame
        except BaseException as error:
            # A late reply would be paired with the next action, so a connection that failed is never reused.
            self._disconnect()
            if isinstance(error, FAULTS) and not isinstance(error, ConnectionFault):
                raise as_fault(error, self.timeout_s) from error
            raise

    async def _connect(self) -> None:
        self._connected = True
        # A wrong address should fail soon, unless the user has asked for more patience than the default.
        timeout_s = self.timeout_s if self.timeout_s > Env.timeout_s else min(self.timeout_s, CONNECT_TIMEOUT_S)
        try:
            async with asyncio.timeout(timeout_s):
                await self.env.connect()
        except FAULTS as error:
            reason = as_fault(error, timeout_s)
            raise ConnectionFault(f"could not connect to {self.env.connection}: {reason}", "unreachable") from error
        if not self._seen_quiet and isinstance(self.env.connection, JsonConnection):
            await asyncio.sleep(QUIET_S)

    async def _expect_silence(self) -> None:
        """A greeting that came late was just taken for the first reply. If so, the real one arrives now."""
        if isinstance(self.env.connection, JsonConnection):
            await asyncio.sleep(QUIET_S)
            self.refuse_unasked()
        self._seen_quiet = True

    def _disconnect(self) -> None:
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


def _flag(frame: Frame, key: str) -> bool:
    value = frame.get(key)
    if value not in (None, False, True):
        raise ProtocolError(f'A frame\'s "{key}" must be true or false, not {brief(value)}.')
    return bool(value)
