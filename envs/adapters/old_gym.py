"""Envs written for OpenAI Gym's API."""

import contextlib
import functools
import importlib.util
import sys
import threading
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.utils.step_api_compatibility import convert_to_terminated_truncated_step_api

from ..errors import GymwireError
from ..signatures import signature
from ..spaces.storage import dump_space, load_space

# Blocking replicas are built at the same time, each on its own thread.
_ALIASING = threading.RLock()
_RESULTS = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}


@contextlib.contextmanager
def gym_importable() -> Iterator[None]:
    """While a user's module loads, let `import gym` find Gymnasium if the abandoned package is not installed."""
    with _ALIASING:
        is_missing = "gym" not in sys.modules and not importlib.util.find_spec("gym")
        aliases = {
            name.replace("gymnasium", "gym", 1): module
            for name, module in list(sys.modules.items())
            if is_missing and (name == "gymnasium" or name.startswith("gymnasium."))
        }
        sys.modules.update(aliases)
        try:
            yield
        finally:
            # Left in place, they would make SB3 believe that the real package is there.
            for name in aliases:
                del sys.modules[name]


def modernise(env: Any, render_mode: str | None = None) -> gymnasium.Env:
    """The env itself if it speaks Gymnasium's API, or an adapter if it speaks an older one."""
    parameters = signature(env.reset).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    has_new_reset = (takes_all or {"seed", "options"} <= parameters.keys()) and "return_info" not in parameters
    if isinstance(env, gymnasium.Wrapper):
        return env
    if isinstance(env, gymnasium.Env) and has_new_reset and not _has_old_habits(env):
        for name in _RESULTS:
            if getattr(getattr(env, name), "__func__", None) is getattr(type(env), name):
                setattr(env, name, functools.partial(_first_call, env, name))
        return env
    return OldGymEnv(env, takes_all or "seed" in parameters, render_mode)


def _first_call(env: gymnasium.Env, name: str, /, *arguments: Any, **options: Any) -> Any:
    """Only a result shows that an env is half migrated. This stands in for the method once, so later calls are free."""
    if getattr(vars(env).get(name), "func", None) is _first_call:
        delattr(env, name)
    result, wanted = getattr(type(env), name)(env, *arguments, **options), _RESULTS[name]
    if not (isinstance(result, tuple | list) and len(result) == len(wanted) and isinstance(result[-1], dict | None)):
        raise GymwireError(
            f"{type(env).__name__} has Gymnasium's reset(seed, options), so its {name} must return "
            f"({', '.join(wanted)}), where info is a dict."
        )
    return result


def _has_old_habits(env: gymnasium.Env) -> bool:
    return "render.modes" in env.metadata or "mode" in signature(env.render).parameters


class OldGymEnv(gymnasium.Env):
    """An adapter for a bare `reset()`, `seed()`, a four-value `step` and `render(mode)`, in any mixture."""

    def __init__(self, env: Any, takes_seed: bool, render_mode: str | None) -> None:
        self.env = env
        self._takes_seed = takes_seed
        # Through their plain description, which also converts the spaces of the real `gym` package.
        self.observation_space = load_space(dump_space(env.observation_space))
        self.action_space = load_space(dump_space(env.action_space))
        metadata = getattr(env, "metadata", {})
        self.metadata = {
            "render_modes": metadata.get("render.modes", metadata.get("render_modes", [])),
            "render_fps": metadata.get("video.frames_per_second", metadata.get("render_fps", 30)),
        }
        self.render_mode = render_mode or getattr(env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        elif seed is not None and isinstance(self.env, gymnasium.Env):
            gymnasium.Env.reset(self.env, seed=seed)
        result = self.env.reset(seed=seed) if self._takes_seed else self.env.reset()
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if has_info and not (
            isinstance(self.observation_space, gymnasium.spaces.Tuple) and result in self.observation_space
        ):
            return result
        return result, {}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = convert_to_terminated_truncated_step_api(
            tuple(self.env.step(action))
        )
        return observation, float(reward), bool(terminated), bool(truncated), info

    def render(self) -> Any:
        takes_mode = "mode" in signature(self.env.render).parameters
        return self.env.render(mode=self.render_mode) if takes_mode else self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self, name) or hasattr(self.env, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self if hasattr(self, name) else self.env, name)
