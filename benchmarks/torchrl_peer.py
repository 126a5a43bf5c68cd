"""Run one wire workload with PPO on TorchRL's asynchronous collector, and print its figures as `peer.py` does."""

import functools
import multiprocessing
import sys
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import MultiAsyncCollector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from workloads import ALL, BlockingCartPole, Stopwatch, Workload, end_at_once

WORKERS = 32


class Batched(EnvBase):
    """One worker's connections. All their requests are sent before any reply is read."""

    def __init__(self, url: str, count: int) -> None:
        super().__init__(batch_size=(count,))
        self.clients = [BlockingCartPole(url) for _ in range(count)]
        self.observation_spec = Composite(observation=Unbounded((count, 4)), shape=(count,))
        self.action_spec, self.reward_spec = Categorical(2, (count,)), Unbounded((count, 1))
        self.done_spec = Categorical(2, (count, 1), dtype=torch.bool)

    def _reset(self, given: Any = None, **_: Any) -> TensorDict:
        is_partial = given is not None and "_reset" in given
        observations = np.zeros((len(self.clients), 4), np.float32)
        for row in np.flatnonzero(given["_reset"]) if is_partial else range(len(self.clients)):
            observations[row] = self.clients[row].reset()[0]
        return TensorDict(observation=torch.from_numpy(observations), batch_size=self.batch_size)

    def _step(self, given: TensorDict) -> TensorDict:
        for client, action in zip(self.clients, given["action"].tolist(), strict=True):
            client.push(action)
        observations, rewards, terminated, truncated, _ = zip(*(each.receive() for each in self.clients), strict=True)
        return TensorDict(
            observation=torch.from_numpy(np.array(observations)),
            reward=torch.tensor(rewards, dtype=torch.float32)[:, None],
            terminated=torch.tensor(terminated)[:, None],
            done=torch.from_numpy(np.logical_or(terminated, truncated))[:, None],
            batch_size=self.batch_size,
        )

    def _set_seed(self, seed: int | None) -> None:
        """The simulator picks its own."""


def train(workload: Workload, url: str) -> None:
    settings, stopwatch = workload.settings, Stopwatch()
    logits = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
    distribution = torch.distributions.Categorical
    actor = ProbabilisticActor(logits, in_keys=["logits"], distribution_class=distribution, return_log_prob=True)
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]))
    advantages = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    losses = ClipPPOLoss(actor, critic, entropy_bonus=False, normalize_advantage=True)
    optimizer = torch.optim.Adam(losses.parameters(), 3e-4)
    each = workload.replicas // WORKERS
    makers = [functools.partial(Batched, url, each)] * WORKERS
    collector = MultiAsyncCollector(makers, actor, frames_per_batch=each * settings["n_steps"])
    parts, steps = [], 0
    for part in collector:
        parts.append(part.clone())
        if len(parts) < WORKERS:
            continue
        with torch.no_grad():
            rollout, parts = advantages(torch.cat(parts)).reshape(-1), []
        for _ in range(settings["n_epochs"]):
            for rows in torch.randperm(len(rollout)).split(settings["batch_size"]):
                loss = losses(rollout[rows])
                optimizer.zero_grad()
                (loss["loss_objective"] + loss["loss_critic"]).backward()
                torch.nn.utils.clip_grad_norm_(losses.parameters(), 0.5)
                optimizer.step()
        collector.update_policy_weights_()
        stopwatch.after_update(steps := steps + len(rollout))
        if steps >= workload.steps:
            stopwatch.report()
            end_at_once()


if __name__ == "__main__":
    _, name, url = sys.argv[1:]
    # Spawned, each of its processes would import torch.
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    train(ALL[name], url)
