"""A typed Env as a `gymnasium.Env`."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

import gymnasium
import numpy as np

from ..env import Env
from ..errors import IllegalAction, ProtocolError, brief
from ..loop import wait
from ..messages import Action, Frame, Observe
from ..outcomes import flag, refuse_near_misses
from ..spaces.schema import schema_of
from .hooks import hook_of
from .session import Session

MAX_REMEMBERED_FRAMES = 256
MAX_COMPARED_MASKS = 5000


class TypedAdapter(gymnasium.Env):
    """What the adapters of a typed Env share: its session, its spaces, and the reading of its frames."""

    def __init__(self, env: Env, timeout_s: float | None = None, period_s: float | None = None) -> None:
        self.env, self.session = env, Session(env, timeout_s, period_s)
        self.schema = schema_of(type(env))
        self.observation_space, self.action_space = self.schema.spaces()
        self._reward = hook_of(env, "reward")
        self._terminated = hook_of(env, "terminated")
        self._truncated = hook_of(env, "truncated")
        self.has_reward = self._reward is not None
        # Whether `legal_actions` has been seen to depend on more than the message and the constructor's arguments.
        self.has_stateful_mask, self._comparisons_left = False, 0
        # The tag and keys of each kind of frame that has been searched for near misses.
        self._checked_keys: set[tuple[str, ...]] = set()
        for problem in self.schema.unobservable:
            warnings.warn(f"{problem} It is left out of the observation.", stacklevel=3)

    def close(self) -> None:
        self.session.close()

    def compare_legal_actions_with(self, build: Callable[[], Env]) -> None:
        """Find out whether an Env that has seen no episode, as a loaded policy's has not, allows the same actions."""
        self._unconnected_env, self._comparisons_left = functools.cache(build), MAX_COMPARED_MASKS

    def _parse(self, frame: Frame) -> tuple[Observe, dict[str, Any]]:
        """A frame's message and info."""
        observe = self.env.parse(frame)
        if "done" in frame and not self._terminated:
            raise ProtocolError(
                'A frame has the key "done", which does not say why the episode ended. Send "terminated" (it is over) '
                f'or "truncated" (it ran out of time), or define {type(self.env).__name__}.terminated(self, observe).'
            )
        info = frame.get("info") or {}
        if not isinstance(info, dict):
            raise ProtocolError(f'A frame\'s "info" must be an object, not {brief(info)}.')
        self.has_reward = self.has_reward or "reward" in frame
        return observe, dict(info)

    def _outcome(self, frame: Frame, observe: Any, action: Action) -> tuple[float, bool, bool]:
        """The reward and the two endings of a frame that follows an action."""
        if (keys := (frame["observe_type"], *frame)) not in self._checked_keys:
            refuse_near_misses(frame, self.env)
            if len(self._checked_keys) < MAX_REMEMBERED_FRAMES:
                self._checked_keys.add(keys)
        reward = self._reward(observe, action) if self._reward else frame.get("reward", 0.0)
        if not (isinstance(reward, float | int | Real) and math.isfinite(reward)):
            raise ProtocolError(f"The reward must be a finite number, not {brief(reward)}.")
        return float(reward), *self._endings(frame, observe)

    def _endings(self, frame: Frame, observe: Any) -> tuple[bool, bool]:
        terminated = bool(self._terminated(observe)) if self._terminated else flag(frame, "terminated")
        return terminated, bool(self._truncated(observe)) if self._truncated else flag(frame, "truncated")

    def _mask_for(self, observe: Observe) -> np.ndarray:
        mask = self.schema.mask(self.env, observe)
        if self._comparisons_left:
            self._comparisons_left -= 1
            with contextlib.suppress(Exception):
                if np.array_equal(mask, self.schema.mask(self._unconnected_env(), observe)):
                    return mask
            self.has_stateful_mask, self._comparisons_left = True, 0
        return mask

    def _check_legal(self, action: Action, mask: np.ndarray, observe: Observe | None) -> None:
        if self.schema.moves and not self.schema.moves.allows(mask, action):
            raise IllegalAction(
                f"{brief(action)} is not among the legal_actions for {brief(observe)}. "
                "A wrapper that repeats or changes actions must keep to them too."
            )

    def _need_episode(self) -> None:
        if not self.session.is_open:
            raise gymnasium.error.ResetNeeded("There is no episode to step in. Call reset() first.")


class ConnectedEnv(TypedAdapter):
    """A typed Env as a `gymnasium.Env`. It connects at the first `reset`, and at the first after a `ConnectionFault`.

    `step` takes a member of the action space or a typed Action. `observe` is the latest typed message. If the Env has
    `legal_actions`, this has `action_masks()`, and `step` raises `IllegalAction` rather than send another.
    """

    def __init__(self, env: Env, timeout_s: float | None = None, period_s: float | None = None) -> None:
        super().__init__(env, timeout_s, period_s)
        self.observe: Observe | None = None
        self._encode = self.schema.episode_encoder()
        self._mask: np.ndarray | None = None
        if self.schema.moves:
            self.action_masks = self._legal_mask

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        frame = self._first_frame(seed)
        self._encode = self.schema.episode_encoder()
        result, self.session.has_begun = self._read(frame), True
        return result

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        message = self._message(action)
        frame = wait(self.session.request(self.env.step, message))
        observation, info = self._read(frame)
        return observation, *self._outcome(frame, self.observe, message), info

    def _first_frame(self, seed: int | None) -> Frame:
        return wait(self.session.start(self.env.reset, seed))

    def _message(self, action: Any) -> Action:
        self._need_episode()
        message = action if isinstance(action, Action) else self.schema.decode(action)
        if self.schema.moves:
            self._check_legal(message, self._legal_mask(), self.observe)
        return message

    def _legal_mask(self) -> np.ndarray:
        if self.observe is None:
            raise gymnasium.error.ResetNeeded("There is no episode to act in. Call reset() first.")
        if self._mask is None:
            self._mask = self._mask_for(self.observe)
        return self._mask.copy()

    def _read(self, frame: Frame) -> tuple[Any, dict[str, Any]]:
        (self.observe, info), self._mask = self._parse(frame), None
        return self._encode(self.observe), info
