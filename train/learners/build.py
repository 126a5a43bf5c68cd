"""Building an algorithm's model, on the device that suits it."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from ...envs.errors import GymwireError
from ...workers.batches import by_key
from ...workers.policies.network_state import note_as_built
from ..config.algorithm import Algorithm
from .threads import torch_threads, work_per_update

# In parameters times minibatch size: the work per update from which a GPU pays.
GPU_PAYS = 3e8


def _trains_by_episode(arguments: dict[str, Any]) -> bool:
    frequency = arguments.get("train_freq")
    return isinstance(frequency, tuple) and frequency[1] == "episode"


def build_model(
    algorithm: Algorithm, env: VecEnv, normalize: bool, seed: int | None, device: str, **changes: Any
) -> Any:
    arguments = algorithm.arguments(env) | changes
    if _trains_by_episode(arguments) and env.num_envs > 1:
        raise GymwireError("algo.train_freq can count episodes only with env.replicas=1. Give a number of steps.")
    if normalize:
        keys = [key for key, part in by_key(env.observation_space).items() if _is_normalised(part)]
        env = VecNormalize(env, norm_obs=bool(keys), norm_obs_keys=keys if any(keys) else None)
    # Seeded weights must not depend on how many threads were in use before.
    with torch_threads(1):
        model = algorithm.construct(env=env, seed=seed, device="cpu" if device == "auto" else device, **arguments)
        if device == "auto" and work_per_update(model) >= GPU_PAYS and torch.cuda.is_available():
            model = algorithm.construct(env=env, seed=seed, device="cuda", **arguments)
    note_as_built(model.policy)
    if isinstance(env, VecNormalize):
        env.gamma = model.gamma
        if buffer := getattr(model, "rollout_buffer", None):
            # SB3 would cut the normalised values of an integer Box to integers.
            parts: dict[str, spaces.Space] = {
                key: spaces.Box(-np.inf, np.inf, part.shape) if _is_normalised(part) else part
                for key, part in by_key(buffer.observation_space).items()
            }
            buffer.observation_space = parts.get("") or spaces.Dict(parts)
    return model


def _is_normalised(space: spaces.Space) -> bool:
    """Pixels are scaled by the policy, and choices have no scale."""
    return isinstance(space, spaces.Box) and not is_image_space(space)
