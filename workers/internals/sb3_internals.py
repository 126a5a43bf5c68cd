"""Every name of SB3's and sb3-contrib's that Gymwire uses and that they do not promise to keep."""

from collections.abc import Callable
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy

from ..libraries import is_stock

# The methods that an algorithm's stock `collect_rollouts` leaves a part of each step to.
ON_POLICY_STEP_METHODS = ("_update_info_buffer",)
OFF_POLICY_STEP_METHODS = ("_update_info_buffer", "_sample_action", "_store_transition")
# Where an algorithm keeps how far it has come. Checkpoints store them under these names.
COUNTERS = ("_n_updates", "_episode_num", "_n_calls", "_current_progress_remaining")
# Keywords with which a constructor checks its arguments, and builds no network or buffer.
WITHOUT_SETUP: dict[str, Any] = {"_init_setup_model": False}


def _private(name: str) -> Any:
    return property(lambda self: getattr(self.model, name), lambda self, value: setattr(self.model, name, value))


class AlgorithmInternals:
    """An algorithm's private attributes and methods, under names of ours."""

    updates = _private("_n_updates")
    episodes = _private("_episode_num")
    total_steps = _private("_total_timesteps")
    progress_remaining = _private("_current_progress_remaining")
    stats_window = _private("_stats_window_size")
    last_observations = _private("_last_obs")
    last_raw_observations = _private("_last_original_obs")
    last_episode_starts = _private("_last_episode_starts")
    last_lstm_states = _private("_last_lstm_states")
    after_step = _private("_on_step")
    update_learning_rate = _private("_update_learning_rate")

    def __init__(self, model: BaseAlgorithm) -> None:
        self.model = model

    def begin_learning(self, more_steps: int, callbacks: list[BaseCallback]) -> BaseCallback:
        """What `learn` does before its loop, with no counter reset. Returns the callbacks as one."""
        return self.model._setup_learn(more_steps, callbacks, False, type(self.model).__name__, False)[1]

    def has_own_after_step(self) -> bool:
        return not is_stock(getattr(type(self.model), "_on_step"))  # noqa: B009

    def update_progress(self) -> None:
        self.model._update_current_progress_remaining(self.model.num_timesteps, self.total_steps)

    def unpickled_names(self) -> set[str]:
        """The attributes that `save` leaves out, or stores as tensors."""
        state_dicts, variables = self.model._get_torch_save_params()
        return {*self.model._excluded_save_params(), *(name.partition(".")[0] for name in state_dicts + variables)}


def replace_methods(model: BaseAlgorithm, **methods: Callable[..., Any]) -> None:
    """On this one object. `save` leaves them out, so that plain SB3 can load the file."""
    left_out = [*model._excluded_save_params(), *methods, "_excluded_save_params"]
    vars(model).update(methods, _excluded_save_params=left_out.copy)


def keep_one_action_noise(model: BaseAlgorithm) -> None:
    """`learn` would replace the action noise with one for each env, and `save` would store them all."""
    set_up = model._setup_learn

    def set_up_without_noise(*arguments: Any, **keywords: Any) -> Any:
        noise, model.action_noise = model.action_noise, None
        try:
            return set_up(*arguments, **keywords)
        finally:
            model.action_noise = noise

    replace_methods(model, _setup_learn=set_up_without_noise)


def likeliest_actions(policy: BasePolicy, observations: Any) -> torch.Tensor:
    """From tensors, and before any scaling or clipping."""
    return policy._predict(observations, deterministic=True)


def noise_features(distribution: Any) -> torch.Tensor:
    """What gSDE multiplies its noise with."""
    return distribution._latent_sde


def end_her_episode(buffer: Any, replica: int) -> None:
    """The replica's newest row ends its episode, which HER may now draw goals from."""
    buffer._compute_episode_length(replica)


def builds_policy(cls: type, method: str) -> bool:
    """Whether SB3 calls this method of a policy from the constructor only."""
    names = ("_build", "_build_mlp_extractor", "init_weights", "make_actor", "make_critic", "make_q_net")
    return issubclass(cls, BasePolicy) and method in names
