"""Finding out whether a wrapper learns from the observations that pass through it."""

import copy
import time
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

# The first episode's length, unless that takes too long, and the second's, which outlasts a stack of frames.
HISTORY_STEPS, HISTORY_S, VIEW_STEPS = 2100, 0.3, 100


def layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """An env's wrappers from the outside in, and then the env."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


class _RepeatingEnv(gymnasium.Env):
    """An env that shows one observation over and over, whatever the actions."""

    def __init__(self, like: gymnasium.Env, shown: Any) -> None:
        self.observation_space, self.action_space = copy.deepcopy((like.observation_space, like.action_space))
        self.shown, self.ends = shown, False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        return copy.deepcopy(self.shown), {}

    def step(self, action: Any) -> Any:
        return copy.deepcopy(self.shown), 0.0, self.ends, False, {}


def learning_wrapper_of(env: gymnasium.Env) -> str | None:
    """The name of a layer whose observations depend on statistics of earlier episodes, if there is one."""
    wrappers = [layer for layer in layers(env) if isinstance(layer, gymnasium.Wrapper)]
    return next((type(wrapper).__name__ for wrapper in wrappers if learns_statistics(wrapper)), None)


def learns_statistics(wrapper: gymnasium.Wrapper) -> bool:
    """Whether the same episode looks different through the wrapper after another first episode.

    Only copies of it are run, on made-up observations, and only if it is one that changes them.
    """
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return _WrapperTest(wrapper).shows_learning()
    except Exception:
        # It holds a file or a device, or it needs the real env.
        return False


class _WrapperTest:
    """One test of whether a wrapper learns."""

    def __init__(self, wrapper: gymnasium.Wrapper) -> None:
        self._wrapper, self._steps = wrapper, None
        inner, outer = copy.deepcopy((wrapper.env.observation_space, wrapper.action_space))
        inner.seed(0)
        outer.seed(0)
        self._usual, self._unusual, self._action = inner.sample(), _extreme(inner), outer.sample()

    def shows_learning(self) -> bool:
        env, _ = self._copy_showing(self._usual)
        if not isinstance(env, gymnasium.ObservationWrapper) and data_equivalence(env.reset(seed=0)[0], self._usual):
            return False
        first, again, other = map(self._view_after, (self._usual, self._usual, self._unusual))
        # Noise makes the first two differ as well.
        return bool(np.abs(other - again).sum() > 10 * np.abs(again - first).sum())

    def _copy_showing(self, shown: Any) -> tuple[gymnasium.Env, _RepeatingEnv]:
        repeater = _RepeatingEnv(self._wrapper.env, shown)
        # deepcopy takes what its memo holds for an object as that object's copy.
        return copy.deepcopy(self._wrapper, {id(layer): repeater for layer in layers(self._wrapper.env)}), repeater

    def _view_after(self, history: Any) -> np.ndarray:
        env, repeater = self._copy_showing(history)
        env.reset(seed=0)
        steps, deadline = 0, time.monotonic() + HISTORY_S
        while steps < (self._steps or HISTORY_STEPS) and (self._steps or not steps or time.monotonic() < deadline):
            env.step(self._action)
            steps += 1
        self._steps, repeater.ends = steps, True
        env.step(self._action)
        repeater.shown, repeater.ends = self._usual, False
        env.reset(seed=0)
        view = [env.step(self._action)[0] for _ in range(VIEW_STEPS)][VIEW_STEPS // 2 :]
        return np.array([_numbers(observation) for observation in view])


def _extreme(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _extreme(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_extreme, space))
    if isinstance(space, spaces.Box):
        return np.minimum(space.high, np.maximum(space.low, 0) + 1e3).astype(space.dtype)
    return space.sample()


def _numbers(observation: Any) -> np.ndarray:
    if isinstance(observation, dict | tuple):
        parts = observation.values() if isinstance(observation, dict) else observation
        return np.concatenate([_numbers(part) for part in parts])
    return np.ravel(observation).astype(float)
