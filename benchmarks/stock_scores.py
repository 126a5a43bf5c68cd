"""Train stock SB3 with the presets' settings, and store its scores for `parity.py`.

This file imports nothing from Gymwire, and states the settings apart from conf/experiment,
so that a slip in a preset shows as a gap in the scores.
"""

import json
from pathlib import Path

import gymnasium
import numpy as np
import torch
from sb3_contrib import TQC, MaskablePPO, RecurrentPPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from workloads import Recall

SCORES = Path(__file__).with_suffix(".json")
SEEDS = (0, 1, 2)
EVAL_SEEDS = range(1_000_000, 1_000_100)


def masked_taxi() -> gymnasium.Env:
    return ActionMasker(gymnasium.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s))


# fmt: off
EXPERIMENTS = {
    "ppo_cartpole": (PPO, "CartPole-v1", 8, 100_000, dict(
        n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8,
        learning_rate=LinearSchedule(1e-3, 0, 1), clip_range=LinearSchedule(0.2, 0, 1))),
    "dqn_cartpole": (DQN, "CartPole-v1", 1, 50_000, dict(
        learning_rate=2.3e-3, batch_size=64, buffer_size=100_000, learning_starts=1000,
        target_update_interval=10, train_freq=256, gradient_steps=128, exploration_fraction=0.16,
        exploration_final_eps=0.04, policy_kwargs=dict(net_arch=[256, 256]))),
    "ppo_pendulum": (PPO, "Pendulum-v1", 4, 100_000, dict(
        n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4)),
    "sac_pendulum": (SAC, "Pendulum-v1", 1, 20_000, dict(learning_rate=1e-3)),
    "td3_pendulum": (TD3, "Pendulum-v1", 1, 20_000, dict(
        learning_rate=1e-3, buffer_size=200_000, learning_starts=10_000, gamma=0.98,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)))),
    "ppo_acrobot": (PPO, "Acrobot-v1", 16, 1_000_000, dict(n_steps=256, n_epochs=4, gae_lambda=0.94)),
    "tqc_pendulum": (TQC, "Pendulum-v1", 1, 8000, dict(learning_rate=1e-3, policy_kwargs=dict(net_arch=[128, 128]))),
    "maskable_ppo_taxi": (MaskablePPO, masked_taxi, 16, 100_000, dict(
        n_steps=128, batch_size=512, n_epochs=6, gamma=0.95, gae_lambda=0.9, ent_coef=0.03,
        learning_rate=LinearSchedule(4e-3, 0, 1))),
    "recurrent_ppo_recall": (RecurrentPPO, Recall, 8, 30_000, dict(
        n_steps=64, batch_size=256, n_epochs=4, learning_rate=1e-2, ent_coef=0.01,
        policy_kwargs=dict(lstm_hidden_size=32, net_arch=[]))),
}
# fmt: on


def score(experiment: str, seed: int) -> float:
    algorithm, env_id, replicas, steps, settings = EXPERIMENTS[experiment]
    env = make_vec_env(env_id, replicas, seed=seed)
    if experiment == "ppo_acrobot":
        env = VecNormalize(env)
    model = algorithm(
        "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy", env, seed=seed, device="cpu", **settings
    ).learn(steps)

    trial = make_vec_env(env_id, len(EVAL_SEEDS), seed=EVAL_SEEDS[0])
    observations, totals, running = trial.reset(), np.zeros(trial.num_envs), np.ones(trial.num_envs, bool)
    state = None
    while running.any():
        seen = env.normalize_obs(observations) if isinstance(env, VecNormalize) else observations
        masks = dict(action_masks=np.stack(trial.env_method("action_masks"))) if algorithm is MaskablePPO else {}
        actions, state = model.predict(seen, state, deterministic=True, **masks)
        observations, rewards, dones, _ = trial.step(actions)
        totals += rewards * running
        running &= ~dones
    return round(float(totals.mean()), 2)


def stored_scores(experiment: str, seeds: list[int]) -> list[float]:
    """Stock SB3's score for each seed, trained only if it is not stored yet."""
    torch.set_num_threads(1)
    scores = json.loads(SCORES.read_text()) if SCORES.exists() else {}
    known = scores.setdefault(experiment, {})
    for seed in seeds:
        if str(seed) not in known:
            known[str(seed)] = score(experiment, seed)
            SCORES.write_text(json.dumps(scores, indent=2) + "\n")
    return [known[str(seed)] for seed in seeds]


if __name__ == "__main__":
    for name in EXPERIMENTS:
        print(name, stored_scores(name, list(SEEDS)), flush=True)
