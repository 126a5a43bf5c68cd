"""Run one workload with one peer at its best settings, and print its speed and memory as JSON.

python peer.py PEER WORKLOAD URL [STEPS]. The peer `ray-vec-env` is stock SB3 on Gymwire's RayVecEnv.
"""

import functools
import os
import sys
from typing import Any

import gymnasium
import torch
from peer_vec_envs import CrowdVecEnv, EnvPoolVecEnv
from workloads import (
    ALL,
    ENV_POOL,
    IMAGE_ENVS,
    SNAPSHOTS,
    WIRE,
    WIRE_CROWD,
    BlockingCartPole,
    Stopwatch,
    Workload,
    is_solved,
    keep_snapshot,
    policy_layers,
)


def env_maker(workload: Workload, url: str) -> Any:
    if workload.env == WIRE:
        return functools.partial(BlockingCartPole, url)
    return IMAGE_ENVS.get(workload.env) or functools.partial(gymnasium.make, workload.env)


def run_sb3(peer: str, workload: Workload, url: str, steps: int) -> None:
    import stable_baselines3 as library
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

    makers = [env_maker(workload, url)] * workload.replicas
    if peer == "ray-vec-env":
        from gymwire.envs.examples.cartpole import CartPole
        from gymwire.workers import RayVecEnv

        env = RayVecEnv(CartPole, workload.replicas, connection={"url": url})
    elif workload.env == WIRE_CROWD:
        env = VecMonitor(CrowdVecEnv(url, workload.replicas))
    elif workload.env == ENV_POOL:
        env = VecMonitor(EnvPoolVecEnv(workload.replicas))
    else:
        env = VecMonitor(SubprocVecEnv(makers, "fork") if workload.env == WIRE else DummyVecEnv(makers))
    if peer == "sbx":
        import sbx as library
    elif workload.algo == "RecurrentPPO":
        import sb3_contrib as library

    stopwatch = Stopwatch()

    class Timer(BaseCallback):
        def _on_rollout_start(self) -> None:
            if self.model.num_timesteps > getattr(self.model, "learning_starts", 0):
                stopwatch.after_update(self.model.num_timesteps)
            if SNAPSHOTS in os.environ:
                keep_snapshot(policy_layers(self.model))

        def _on_step(self) -> bool:
            return not is_solved()

    policy = "CnnPolicy" if workload.env in IMAGE_ENVS else "MlpPolicy"
    policy = policy.replace("Policy", "LstmPolicy") if workload.algo == "RecurrentPPO" else policy
    seed = int(os.environ.get("PEER_SEED", 0))
    model = getattr(library, workload.algo)(policy, env, seed=seed, device="cpu", **workload.settings)
    model.learn(steps, Timer())
    stopwatch.after_update(model.num_timesteps)
    stopwatch.report()
    env.close()


def run_rllib(workload: Workload, url: str, steps: int) -> None:
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.tune import register_env

    ray.init(include_dashboard=False)
    register_env("workload", lambda _: env_maker(workload, url)())
    settings, batch = workload.settings, workload.replicas * workload.settings["n_steps"]
    algorithm = (
        PPOConfig()
        .environment("workload", disable_env_checking=True)
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=workload.replicas,
            gym_env_vectorize_mode="async" if workload.env == WIRE else "sync",
        )
        .training(
            train_batch_size_per_learner=batch, minibatch_size=settings["batch_size"], num_epochs=settings["n_epochs"]
        )
        .rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False})
        .build_algo()
    )
    # It is several times slower than the others, so it gets fewer iterations.
    stopwatch, iterations = Stopwatch(), max(steps // batch // 4, 2)
    for iteration in range(1, iterations + 1):
        algorithm.train()
        stopwatch.after_update(iteration * batch)
    stopwatch.report()
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    peer, name, url, *more = sys.argv[1:]
    workload = ALL[name]
    torch.set_num_threads(int(os.environ["PEER_THREADS"]))
    steps = int(more[0]) if more else workload.steps
    run_rllib(workload, url, steps) if peer == "rllib" else run_sb3(peer, workload, url, steps)
