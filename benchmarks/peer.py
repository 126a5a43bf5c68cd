"""Run one workload with one peer at its best settings, and print its speed and memory as JSON.

python peer.py PEER WORKLOAD URL [STEPS]. The peer `ray-vec-env` is stock SB3 on Gymwire's RayVecEnv.
"""

import functools
import json
import os
import sys
import time
from typing import Any

import gymnasium
import psutil
import torch
from workloads import UNTUNED, WIRE, WORKLOADS, BlockingCartPole, Pixels, Workload, memory_mib


class Stopwatch:
    """Starts after the first update."""

    start: tuple[int, float] | None = None

    def after_update(self, steps: int) -> None:
        if not self.start:
            self.memory = memory_mib(psutil.Process())
            self.start = steps, time.perf_counter()

    def report(self, steps: int) -> None:
        speed = (steps - self.start[0]) / (time.perf_counter() - self.start[1])
        print(json.dumps({"steps_per_second": speed, "memory_mib": self.memory}), flush=True)


def env_maker(workload: Workload, url: str) -> Any:
    if workload.env == WIRE:
        return functools.partial(BlockingCartPole, url)
    return Pixels if "Pixels" in workload.env else functools.partial(gymnasium.make, workload.env)


def run_sb3(peer: str, workload: Workload, url: str, steps: int) -> None:
    import stable_baselines3 as library
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

    makers = [env_maker(workload, url)] * workload.replicas
    if peer == "ray-vec-env":
        from gymwire.envs.examples.cartpole import CartPole
        from gymwire.workers import RayVecEnv

        env = RayVecEnv(CartPole, workload.replicas, connection={"url": url})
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

        def _on_step(self) -> bool:
            return True

    policy = "CnnPolicy" if "Pixels" in workload.env else "MlpPolicy"
    policy = policy.replace("Policy", "LstmPolicy") if workload.algo == "RecurrentPPO" else policy
    model = getattr(library, workload.algo)(policy, env, seed=0, device="cpu", **workload.settings)
    model.learn(steps, Timer())
    stopwatch.report(model.num_timesteps)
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
    stopwatch.report(iterations * batch)
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    peer, name, url, *more = sys.argv[1:]
    workload = (WORKLOADS | UNTUNED)[name]
    torch.set_num_threads(int(os.environ["PEER_THREADS"]))
    steps = int(more[0]) if more else workload.steps
    run_rllib(workload, url, steps) if peer == "rllib" else run_sb3(peer, workload, url, steps)
