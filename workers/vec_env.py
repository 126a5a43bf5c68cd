"""The workers as a lock-step SB3 VecEnv."""

import contextlib
import secrets
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from pydantic import ValidationError
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from ..envs.crowds.crowd import ByAgent
from ..envs.env import explain
from ..envs.errors import ConnectionFault, GymwireError
from ..envs.recipe import recipe_for
from .batches import join
from .hosts.base import Placement, PoolListener
from .hosts.session import ray_session
from .pool import Pool
from .worker import Worker
from .worlds.calls import EnvCall
from .worlds.scores import Outcome, ScoreUnit, add_episode
from .worlds.spec import ReplicaSpec

# How often RayVecEnv waits to see that no connection has sent a frame too many.
CONFIRM_EVERY_S = 30


class PoolVecEnv(VecEnv):
    """A pool that somebody else closes, as a VecEnv that behaves as a `DummyVecEnv` of `Monitor`s does."""

    def __init__(self, pool: Pool, unit: ScoreUnit) -> None:
        self.pool, self._unit, self._started = pool, unit, time.time()
        self.observations: Any = None
        # For each replica, the episode that the latest step ended, if it did.
        self.outcomes: list[Outcome | None] = []
        self._actions: Any = None
        # The pool's generations when the caller's observations were current, or None if they are not.
        self._in_step: list[int] | None = None
        super().__init__(pool.columns, pool.observation_space, pool.action_space)
        self.metadata = self.get_attr("metadata", 0)[0]

    def reset(self) -> VecEnvObs:
        self._refuse_crowds()
        shares = self._by_worker(self._seeds, self._options)
        observations, infos = zip(*self.pool.call(Worker.reset, own=shares, setup=True), strict=True)
        self.reset_infos = [info for share in infos for info in share]
        self._reset_seeds()
        self._reset_options()
        self._in_step = list(self.pool.generations)
        return join(list(observations))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        """Raises `ConnectionFault` if a replica has no real step to return. Call `reset` to go on."""
        if self._in_step is None:
            raise gymnasium.error.ResetNeeded("Call reset() before the first step, and again after a fault.")
        if len(self._actions) != self.num_envs:
            raise ValueError(f"{self.num_envs} replicas need as many actions, not {len(self._actions)}.")
        in_step, self._in_step = self._in_step, None
        if in_step != self.pool.generations:
            raise ConnectionFault("A worker was replaced since the last step, and its episodes are lost", "worker")
        steps = self.pool.call(Worker.step, own=self._by_worker(self._actions), repeatable=False)
        for step in steps:
            if isinstance(step, ConnectionFault):
                raise step
        self._in_step = in_step
        self.reset_infos = [info for step in steps for info in step.reset_infos]
        observations, rewards, dones = (join([step[part] for step in steps]) for part in range(3))
        self.observations, infos = observations, [info for step in steps for info in step.infos]
        self.outcomes = [outcome for step in steps for outcome in step.outcomes]
        for info, outcome in zip(infos, self.outcomes, strict=True):
            if outcome:
                add_episode(info, self._unit.monitor_entry(outcome, time.time() - self._started))
        return observations, rewards, dones, infos

    def close(self) -> None:
        pass

    def get_images(self) -> list[np.ndarray | None]:
        return self.env_method("render") if self.render_mode == "rgb_array" else [None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        if self._fits_masks(attr_name):
            return self.pool.has_masks()
        return all(self._apply(lambda env: env.has_wrapper_attr(attr_name), None))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._apply(lambda env: env.get_wrapper_attr(attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._apply(EnvCall(attr_name, (value,), {}, assigns=True), indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if self._fits_masks(method_name):
            masks = [mask for share in self.pool.call(Worker.masks) for mask in share]
            return [masks[index] for index in self._get_indices(indices)]
        return self._apply(EnvCall(method_name, args, kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class is Monitor:
            # Each episode's last info has the "episode" entry that a Monitor adds.
            return [True for _ in self._get_indices(indices)]

        def is_wrapped(env: Any) -> bool:
            return isinstance(env, gymnasium.Wrapper) and (isinstance(env, wrapper_class) or is_wrapped(env.env))

        return self._apply(is_wrapped, indices)

    def _fits_masks(self, name: str) -> bool:
        """Where the spaces are fitted to SB3, so are the masks, whichever way the env gives them."""
        return name == "action_masks" and self.pool.layout is not None

    def _by_worker(self, *rows: Any) -> dict[int, tuple[Any, ...]]:
        shards = enumerate(self.pool.shards)
        return {number: tuple(row[shard.start : shard.stop] for row in rows) for number, shard in shards}

    def _apply(self, function: Callable[[Any], Any], indices: VecEnvIndices) -> list[Any]:
        """A crowd stands for all its agents, and is asked once."""
        places = [divmod(range(self.num_envs)[index], self.pool.agents) for index in self._get_indices(indices)]
        if not self.pool.is_crowd:
            return self.pool.on_envs(function, [replica for replica, _ in places])
        asked = list(dict.fromkeys(replica for replica, _ in places))
        results = dict(zip(asked, self.pool.on_envs(function, asked), strict=True))
        answers = ((results[replica], agent) for replica, agent in places)
        return [answer[agent % len(answer)] if isinstance(answer, ByAgent) else answer for answer, agent in answers]

    def _refuse_crowds(self) -> None:
        if self.pool.is_crowd:
            raise GymwireError("A world with many agents cannot be stepped as a VecEnv. Train it with gymwire train.")


class RayVecEnv(PoolVecEnv):
    """`replicas` copies of an env on Ray workers, overlapped within each worker.

    `env` is an Env class, a gym class, a function that makes an env, or any `env.id`. The other keywords are
    those of the config's `env` section, such as `connection`, `kwargs`, `wrappers`, `launch` and `blocking`.
    It uses the program's own Ray connection if there is one, then `address`, and otherwise a private local Ray.
    """

    def __init__(
        self,
        env: str | Callable[..., Any],
        replicas: int = 8,
        workers: int | None = None,
        *,
        seed: int | None = None,
        address: str | None = None,
        placement: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        recipe = recipe_for(env, **settings)
        recipe.source()
        if recipe.period_s:
            raise GymwireError("A VecEnv stands still during updates, and a real-time world cannot. Use gymwire train.")
        if replicas < max(workers or 1, 1):
            raise GymwireError(f"replicas={replicas} is too few: each worker needs at least one.")
        try:
            where = Placement(count=workers, **(placement or {}))
        except ValidationError as error:
            raise GymwireError(explain(error)) from None
        # The newest `episode` entries that hold the wrappers' total. SB3 keeps these very objects for its means.
        self._wrapped_entries: deque[dict[str, Any]] = deque(maxlen=10_000)
        unit = ScoreUnit(restate=self._restate)
        self._confirmed_at = time.monotonic()
        with contextlib.ExitStack() as stack:
            if where.count != 0:
                stack.enter_context(ray_session(address))
            spec = ReplicaSpec(recipe, (secrets.randbits(32) if seed is None else seed,), layout=None)
            super().__init__(stack.enter_context(contextlib.closing(Pool(spec, replicas, where, PoolListener()))), unit)
            self._refuse_crowds()
            self._stack = stack.pop_all()
        if seed is not None:
            self.seed(seed)

    def step_wait(self) -> VecEnvStepReturn:
        if time.monotonic() - self._confirmed_at > CONFIRM_EVERY_S:
            self.pool.confirm_pairing()
            self._confirmed_at = time.monotonic()
        *result, infos = super().step_wait()
        if self._unit.is_wrappers():
            self._wrapped_entries += (
                info["episode"] for info, ended in zip(infos, self.outcomes, strict=True) if ended
            )
        return *result, infos  # pyright: ignore[reportReturnType]

    def close(self) -> None:
        self._stack.close()

    def _restate(self) -> None:
        for entry in self._wrapped_entries:
            entry["r"] = 0.0
