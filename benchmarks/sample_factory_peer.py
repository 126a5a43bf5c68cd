"""Run one workload with Sample Factory's asynchronous PPO, and print its figures as `peer.py` does."""

import functools
import multiprocessing
import shutil
import sys
import tempfile
from typing import Any

import gymnasium
import numpy as np
from sample_factory.algo.learning.learner import Learner
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.algo.utils.multiprocessing_utils import get_mp_ctx
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner
from workloads import ALL, WIRE, BlockingCartPole, Stopwatch, Workload, end_at_once, is_solved, keep_snapshot

# On the wire, more processes hide more of the waiting. In process, they only take turns on the cores.
WIRE_WORKERS, OTHER_WORKERS = 64, 2


class Batched(gymnasium.Env):
    """One worker's envs. All their requests are sent before any reply is read."""

    is_multiagent = True

    def __init__(self, envs: list[Any]) -> None:
        self.envs, self.num_agents = envs, len(envs)
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space

    def reset(self, **_: Any) -> Any:
        return np.array([env.reset()[0] for env in self.envs]), [{}] * len(self.envs)

    def step(self, actions: Any) -> Any:
        pairs = list(zip(self.envs, np.ravel(actions).tolist(), strict=True))
        if isinstance(self.envs[0], BlockingCartPole):
            for env, action in pairs:
                env.push(action)
            results = [env.receive() for env in self.envs]
        else:
            results = [env.step(action) for env, action in pairs]
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        observations = np.array(observations)
        for row in np.flatnonzero(np.logical_or(terminated, truncated)):
            observations[row] = self.envs[row].reset()[0]
        return observations, np.float32(rewards), np.array(terminated), np.array(truncated), list(infos)


def make(workload: Workload, url: str, count: int, *_: Any, **__: Any) -> Batched:
    return Batched(
        [BlockingCartPole(url) if workload.env == WIRE else gymnasium.make(workload.env) for _ in range(count)]
    )


def options_for(workload: Workload, workers: int, folder: str) -> dict[str, Any]:
    """SB3's network and the workload's updates."""
    settings = workload.settings
    return {
        **dict(env="workload", train_dir=folder, device="cpu"),
        **dict(num_workers=workers, num_envs_per_worker=1, worker_num_splits=1, batched_sampling=True),
        **dict(set_workers_cpu_affinity=False, decorrelate_envs_on_one_worker=False, log_to_file=False),
        **dict(rollout=settings["n_steps"], batch_size=settings["batch_size"], num_epochs=settings["n_epochs"]),
        "num_batches_per_epoch": workload.replicas * settings["n_steps"] // settings["batch_size"],
        **dict(use_rnn=False, recurrence=1),
        **dict(nonlinearity="tanh", actor_critic_share_weights=False, normalize_input=False, value_bootstrap=True),
        **dict(gamma=settings.get("gamma", 0.99), gae_lambda=settings.get("gae_lambda", 0.95), ppo_clip_ratio=0.2),
        **dict(learning_rate=settings.get("learning_rate", 3e-4), exploration_loss_coeff=0),
    }


def keep_snapshots() -> None:
    train = Learner.train

    def train_and_keep(learner: Learner, batch: Any) -> Any:
        result = train(learner, batch)
        network = learner.actor_critic
        keep_snapshot([*network.actor_encoder.parameters(), *network.action_parameterization.parameters()])
        return result

    Learner.train = train_and_keep


if __name__ == "__main__":
    _, name, url = sys.argv[1:]
    workload, stopwatch = ALL[name], Stopwatch()
    workers = WIRE_WORKERS if workload.env == WIRE else OTHER_WORKERS

    class Timer(AlgoObserver):
        def on_training_step(self, runner: Any, _: int) -> None:
            stopwatch.after_update(runner.env_steps[0])
            if runner.env_steps[0] >= workload.steps or is_solved():
                stopwatch.report()
                shutil.rmtree(scratch)
                end_at_once()

    # Spawned, each of its processes would import torch.
    get_mp_ctx.mp_ctx = multiprocessing.get_context("fork")
    register_env("workload", functools.partial(make, workload, url, workload.replicas // workers))
    keep_snapshots()
    with tempfile.TemporaryDirectory() as scratch:
        words = [f"--{key}={value}" for key, value in options_for(workload, workers, scratch).items()]
        words += ["--encoder_mlp_layers", "64", "64"]
        _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))
        runner.register_observer(Timer())
        runner.init()
        runner.run()
