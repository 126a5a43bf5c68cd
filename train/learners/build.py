"""Choosing the learner class, its device and its threads."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from threadpoolctl import threadpool_limits

from ...envs.errors import GymwireError
from ...workers.allocator import keep_freed_memory
from ...workers.batches import by_key
from ...workers.graphs.large import HAS_AVX512
from ...workers.policies.network_state import note_as_built
from ..config.algorithm import Algorithm
from .policy_gradient import A2CLearner, PPOLearner
from .q_learning import DDPGLearner, DQNLearner, SACLearner, TD3Learner
from .threads import most_threads

LEARNERS = {PPO: PPOLearner, A2C: A2CLearner, DQN: DQNLearner, SAC: SACLearner, TD3: TD3Learner, DDPG: DDPGLearner}

# In parameters times minibatch size: the work per update from which more threads pay, and from which a GPU does.
THREADS_PAY = 2e7 if HAS_AVX512 else 1.5e7
GPU_PAYS = 3e8


def is_built_in(model: BaseAlgorithm) -> bool:
    """Whether its algorithm is one whose way of acting the workers know."""
    return type(model) in (*LEARNERS, *LEARNERS.values())


def _trains_by_episode(arguments: dict[str, Any]) -> bool:
    frequency = arguments.get("train_freq")
    return isinstance(frequency, tuple) and frequency[1] == "episode"


def why_lock_step(algorithm: Algorithm, arguments: dict[str, Any]) -> str | None:
    """Why the algorithm must step a VecEnv itself and cannot take fragments, if that is so."""
    if algorithm.cls not in LEARNERS:
        return f"{algorithm.name} collects in its own way"
    if arguments.get("replay_buffer_class"):
        return "it has its own replay_buffer_class"
    if not (arguments.get("replay_buffer_kwargs") or {}).get("handle_timeout_termination", True):
        return "without handle_timeout_termination, a cut episode would look terminated"
    if arguments.get("use_sde") and _trains_by_episode(arguments):
        return "gSDE's noise must last for a whole episode"
    buffer_class = arguments.get("rollout_buffer_class") or RolloutBuffer
    if buffer_class.add not in (RolloutBuffer.add, DictRolloutBuffer.add):
        return "its rollout_buffer_class has its own add"
    return None


def build_model(
    algorithm: Algorithm, env: VecEnv, normalize: bool, seed: int | None, device: str, **changes: Any
) -> Any:
    arguments = algorithm.arguments(env) | changes
    if _trains_by_episode(arguments) and env.num_envs > 1:
        raise GymwireError("algo.train_freq can count episodes only with env.replicas=1. Give a number of steps.")
    if normalize:
        keys = [key for key, part in by_key(env.observation_space).items() if _is_normalised(part)]
        env = VecNormalize(env, norm_obs=bool(keys), norm_obs_keys=keys if any(keys) else None)
    cls = algorithm.cls if why_lock_step(algorithm, arguments) else LEARNERS[algorithm.cls]
    # Seeded weights must not depend on how many threads were in use before.
    torch.set_num_threads(1)
    model = algorithm.construct(cls, env=env, seed=seed, device="cpu" if device == "auto" else device, **arguments)
    if device == "auto" and work_per_update(model) >= GPU_PAYS and torch.cuda.is_available():
        model = algorithm.construct(cls, env=env, seed=seed, device="cuda", **arguments)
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


def work_per_update(model: BaseAlgorithm) -> float:
    """Roughly, multiplications per forward pass of a minibatch. A convolution uses each weight many times."""
    batch = getattr(model, "batch_size", None) or getattr(model, "n_steps", 1) * model.n_envs
    weights = sum(parameter.numel() * (100 if parameter.dim() > 2 else 1) for parameter in model.policy.parameters())
    return batch * weights


def tune_process(model: BaseAlgorithm) -> int:
    """Suit the process to the model's updates. Returns the number of threads that they use."""
    keep_freed_memory()
    threads = most_threads() if work_per_update(model) >= THREADS_PAY else 1
    torch.set_num_threads(threads)
    # NumPy gets the small products only, and its idle threads would spin.
    threadpool_limits(1, "blas")
    return threads
