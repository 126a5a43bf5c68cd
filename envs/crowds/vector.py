"""A Gymnasium `VectorEnv` as a crowd, in which each sub-environment is an agent."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from ..adapters.wrappers import learning_wrapper_of
from ..errors import GymwireError
from .crowd import ByAgent, Crowd, Entry


class VectorCrowd(Crowd):
    """A `VectorEnv` in any of its auto-reset modes. The step in which one restarts an env is nobody's step."""

    def __init__(self, env: VectorEnv) -> None:
        self.env, self._count = env, env.num_envs
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        # EnvPool's own `observation_space` is that of one env.
        self._batched = batch_space(self.observation_space, self._count)
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        # The latest action of each env. One that is being restarted gets its own again, and ignores it.
        self._actions: list[Any] = [None] * self._count
        # The vector env itself, if it is made of Gymnasium envs that can be asked.
        self._parts = env.unwrapped if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv) else None
        self._has_masks = self._parts is not None and self.has_wrapper_attr("action_masks")
        if _is_env_pool(env) and (env.is_async or env.config["max_num_players"] > 1):  # pyright: ignore
            raise GymwireError("An EnvPool must step all its envs at once, with one player each. Leave batch_size out.")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None and _is_env_pool(self.env):
            # It takes a seed only when it is made.
            spec: Any = self.env.spec
            self.env, seed = type(self.env)(type(spec)(spec.config._replace(seed=seed % 2**30, env_seed=[]))), None  # pyright: ignore
        return self._starts(*self.env.reset(seed=seed, options=options)), {}

    def step(self, action: Mapping[Any, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        for agent, chosen in action.items():
            self._actions[agent] = chosen
        observations, rewards, terminated, truncated, infos = self.env.step(self._action_batch())
        outcomes = (np.asarray(each).tolist() for each in (rewards, terminated, truncated))
        entries = list(map(Entry, itertools.count(), self._rows(observations), *outcomes, self._infos(infos)))
        if self._mode is not AutoresetMode.NEXT_STEP and (has_ended := np.logical_or(terminated, truncated)).any():
            entries = self._with_restarts(entries, has_ended, infos)
        return entries, 0.0, False, False, {}

    def has_wrapper_attr(self, name: str) -> bool:
        if self._parts is None:
            return hasattr(self.env.unwrapped, name)
        return all(self._parts.call("has_wrapper_attr", name))

    def get_wrapper_attr(self, name: str) -> Any:
        if self._parts is None:
            return getattr(self if hasattr(self, name) else self.env.unwrapped, name)
        return self.call("get_wrapper_attr", name) if self.has_wrapper_attr(name) else getattr(self, name)

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        # An async env would close at a missing name.
        if self._parts is None or not self.has_wrapper_attr(name):
            return super().call(name, *arguments, **keywords)
        return ByAgent(self._parts.call(name, *arguments, **keywords))

    def assign(self, name: str, value: Any) -> None:
        if self._parts is None:
            setattr(self.env.unwrapped, name, value)
        else:
            self._parts.set_attr(name, [value] * self._count)

    def learning_wrapper(self) -> str | None:
        layer = self.env
        while isinstance(layer, VectorWrapper):
            if hasattr(layer, "obs_rms"):
                return type(layer).__name__
            layer = layer.env
        if isinstance(self._parts, AsyncVectorEnv):
            with contextlib.closing(self._parts.env_fns[0]()) as specimen:
                return learning_wrapper_of(specimen)
        return None if self._parts is None else learning_wrapper_of(self._parts.envs[0])

    def close(self) -> None:
        self.env.close()

    def _action_batch(self) -> Any:
        space = self.action_space
        if space.shape is not None:
            # Many times faster than Gymnasium's own way.
            return np.array(self._actions, space.dtype)
        return concatenate(space, self._actions, create_empty_array(space, self._count))

    def _with_restarts(self, entries: list[Entry], has_ended: np.ndarray, infos: Any) -> list[Entry]:
        ended = np.flatnonzero(has_ended).tolist()
        if self._mode is AutoresetMode.DISABLED:
            starts = self._starts(*self.env.reset(options={"reset_mask": has_ended}))
        else:
            starts = [entry._replace(reward=0.0, terminated=False, truncated=False) for entry in entries]
            for agent in ended:
                info = infos[agent] if isinstance(infos, list) else _InfoRow(infos, agent)
                entries[agent] = entries[agent]._replace(observation=info["final_obs"], info=info.get("final_info", {}))
        return entries + [starts[agent] for agent in ended]

    def _starts(self, observations: Any, infos: dict[str, Any]) -> list[Entry]:
        rows = enumerate(zip(self._rows(observations), self._infos(infos), strict=False))
        return [Entry(agent, observation, 0.0, False, False, info) for agent, (observation, info) in rows]

    def _rows(self, observations: Any) -> Iterator[Any]:
        """Of a copy, since the env may write its next observations into the same arrays."""
        return iterate(self._batched, copy.deepcopy(observations))

    def _infos(self, infos: dict[str, Any] | list[dict[str, Any]]) -> Iterator[Mapping[str, Any]]:
        if self._has_masks:
            masks = self.call("action_masks")
            return ({**info, "action_mask": mask} for info, mask in zip(_by_env(infos), masks, strict=False))
        return _by_env(infos)


def _by_env(infos: dict[str, Any] | list[dict[str, Any]]) -> Iterator[Mapping[str, Any]]:
    if isinstance(infos, list):
        return iter(infos)
    return map(_InfoRow, itertools.repeat(infos), itertools.count()) if infos else itertools.repeat({})


class _InfoRow(Mapping[str, Any]):
    """One env's part of a vector env's info. It is taken out only when somebody reads it, which is seldom."""

    __slots__ = ("_infos", "_row")

    def __init__(self, infos: Mapping[str, Any], row: int) -> None:
        self._infos, self._row = infos, row

    def __getitem__(self, key: str) -> Any:
        value = self._infos[key]
        if f"_{key}" in self._infos and not self._infos[f"_{key}"][self._row]:
            raise KeyError(key)
        if isinstance(value, dict):
            return dict(_InfoRow(value, self._row))
        return value[self._row] if isinstance(value, list) or np.ndim(value) else value

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._infos if not key.startswith(("_", "final_")) and key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _is_env_pool(env: VectorEnv) -> bool:
    return any(kind.__module__.startswith("envpool.") for kind in type(env).__mro__)
