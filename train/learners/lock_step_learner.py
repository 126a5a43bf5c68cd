"""The learner for an algorithm that collects in its own way, by stepping all replicas together."""

import inspect
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnvWrapper, VecTransposeImage

from ...envs.errors import ConnectionFault, GymwireError
from ...envs.imports import names_in
from ...workers.acting.fragments import Episode
from ...workers.internals.sb3_internals import OFF_POLICY_STEP_METHODS, ON_POLICY_STEP_METHODS, AlgorithmInternals
from ...workers.libraries import is_stock
from ...workers.policies.probing import RecentObservations, own_way_of_acting
from ...workers.vec_env import PoolVecEnv
from ...workers.worker import Worker
from ..config.settings import Settings
from .announcer import LogEpisode
from .learner import Learner
from .replay_buffers import cut_all_episodes


def why_lock_step(model: Any, recent: RecentObservations | None = None) -> str | None:
    """Why a model must step a VecEnv itself and cannot take fragments, if that is so.

    Without observations, only what shows before the model is set up.
    """
    cls = type(model)
    if isinstance(model, OnPolicyAlgorithm):
        methods = ("collect_rollouts", *ON_POLICY_STEP_METHODS)
    elif isinstance(model, OffPolicyAlgorithm):
        methods = ("collect_rollouts", "predict", *OFF_POLICY_STEP_METHODS)
    else:
        return f"{cls.__name__} collects in its own way"
    if own := [name for name in methods if not is_stock(getattr(cls, name))]:
        return f"{cls.__name__} has its own {own[0]}"
    for learn in (vars(each)["learn"] for each in cls.__mro__ if "learn" in vars(each) and not is_stock(each)):
        names = set(names_in(inspect.unwrap(learn).__code__))
        if "collect_rollouts" in names or "learn" not in names:
            return f"{cls.__name__}.learn has a loop of its own"
    env = model.env
    while isinstance(env, VecEnvWrapper):
        if type(env) is not VecTransposeImage and env is not model.get_vec_normalize_env():
            return f"{cls.__name__} puts a {type(env).__name__} around its env"
        env = env.venv
    if getattr(model, "optimize_memory_usage", False):
        return "with optimize_memory_usage, the buffer has no place for the last observation before a fault"
    return recent and own_way_of_acting(model, recent.rows())


def refuse_lock_step(reason: str | None, settings: Settings, is_crowd: bool) -> None:
    if reason and (is_crowd or settings.env.period_s):
        world = "A world with many agents" if is_crowd else "A real-time world"
        raise GymwireError(f"{world} cannot be trained by an algorithm whose envs must step together: {reason}.")
    if reason and settings.pace == "free":
        raise GymwireError(f"This run needs pace=even, since its replicas must step together: {reason}.")


class LockStepLearner(Learner):
    """A learner whose model steps the pool as a VecEnv, just as it would under SB3 alone."""

    def __init__(
        self,
        model: Any,
        callbacks: list[BaseCallback],
        reason: str,
        recent: RecentObservations,
        log_episode: LogEpisode,
    ) -> None:
        super().__init__(model, callbacks)
        self._env: PoolVecEnv = model.env.unwrapped
        self._reason, self._recent, self._log_episode = reason, recent, log_episode
        self._env.seed(model.seed + model.num_timesteps)

    def paths(self) -> dict[str, str]:
        return {"acting": f"lock-step ({self._reason})", "updates": "the algorithm's own"}

    def run_own_loop(self, total_steps: int, first_callback: BaseCallback) -> None:
        try:
            super().run_own_loop(total_steps, first_callback)
        except ConnectionFault as fault:
            raise GymwireError(f"{fault}. A lock-step run cannot leave out a step, so it stops here.") from None

    def after_step(self) -> None:
        self._recent.add(self._env.observations)
        for replica, outcome in enumerate(self._env.outcomes):
            if outcome:
                self._log_episode(self.model.num_timesteps, Episode(0, replica, outcome))

    def after_evaluation(self) -> None:
        """The model would go on from observations that are out of date."""
        if not any(self._env.pool.call(Worker.has_cut_episodes)):
            return
        model, internals = self.model, AlgorithmInternals(self.model)
        cut_all_episodes(getattr(model, "replay_buffer", None))
        internals.last_observations, internals.last_episode_starts = model.env.reset(), np.ones(model.n_envs, bool)
        if normalizer := model.get_vec_normalize_env():
            internals.last_raw_observations = normalizer.get_original_obs()
