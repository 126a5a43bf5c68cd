"""Finding out whether a wrapper learns from the observations that pass through it."""

import copy
import pickle
import warnings
from typing import Any

import gymnasium
import numpy as np

from .recipe import apply_wrapper

# Longer than a stack of frames or a delay remembers.
STEPS = 100


class _Tape(gymnasium.Env):
    """Shows the observations that it is given, whatever the actions."""

    def __init__(self, like: gymnasium.Env) -> None:
        self.observation_space, self.action_space = copy.deepcopy((like.observation_space, like.action_space))

    def insert(self, seed: int, length: int | None) -> None:
        self.observation_space.seed(seed)
        self._frames, self._length = [self.observation_space.sample() for _ in range(8)], length

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._age = 0
        return copy.deepcopy(self._frames[0]), {}

    def step(self, action: Any) -> Any:
        self._age += 1
        return copy.deepcopy(self._frames[self._age % len(self._frames)]), 0.0, self._age == self._length, False, {}


def learns_statistics(wrapper: Any, inner: gymnasium.Env) -> bool:
    """Whether the same episode looks different through the wrapper after another first episode.

    `wrapper` is an entry of `env.wrappers`, and `inner` has the spaces that it wraps. `inner` is not stepped.
    """

    def view_after(history: int) -> bytes:
        tape = _Tape(inner)
        env, observation = apply_wrapper(wrapper, tape), None
        env.action_space.seed(0)
        for seed, length in ((history, STEPS // 2), (0, None)):
            tape.insert(seed, length)
            env.reset(seed=0)
            for _ in range(STEPS):
                observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
                if terminated or truncated:
                    break
        return pickle.dumps(observation)

    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            first = view_after(1)
            # The third run tells learning from noise.
            return first != view_after(2) and first == view_after(1)
    except Exception:
        # It needs the real env, as Atari's wrappers do.
        return False
