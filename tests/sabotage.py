"""Killing workers and simulators, and checking the ledger's rows afterwards."""

import os
import signal
from collections import defaultdict

import numpy as np
import psutil
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from toys import Spy

from gymwire.envs.examples.ledger import wrong_rows
from gymwire.workers.worker import Worker


class Saboteur(Spy):
    """Sends a signal to a worker or simulator before the given rollouts."""

    def __init__(self, victim, at, name="SIGKILL"):
        super().__init__()
        self.victim, self.at, self.signal = victim, at, signal.Signals[name]

    def _on_rollout_start(self):
        super()._on_rollout_start()
        if len(self.weights) in self.at:
            worker = psutil.Process(
                self.training_env.unwrapped.pool.call(Worker.apply, lambda _: os.getpid(), own={0: ([0],)})[0][0]
            )
            simulators = [child for child in worker.children() if "ledger" in child.cmdline()]
            (worker if self.victim == "worker" else simulators[0]).send_signal(self.signal)


def saboteur(victim, at, name="SIGKILL"):
    return f"callbacks=[{{_target_:sabotage.Saboteur,victim:{victim},at:{at},name:{name}}}]"


def check_replay_buffer(buffer, pace="even"):
    order = "episodes" if pace == "even" else "none" if type(buffer) is ReplayBuffer else "runs"
    size = buffer.size()
    dones, timeouts = buffer.dones[:size] == 1, buffer.timeouts[:size] == 1
    arrays = (
        buffer.observations[:size],
        buffer.actions[:size, :, 0],
        buffer.rewards[:size],
        buffer.next_observations[:size],
    )
    assert not wrong_rows(*arrays, dones & ~timeouts, dones, order).any()
    return count_cuts(buffer.observations[:size]) if pace == "free" else (dones & (arrays[0][..., 1] < 19)).sum()


def count_cuts(observations):
    """The episodes that stop short. None may lack a step before its last."""
    steps = defaultdict(set)
    for episode, step, _ in observations.reshape(-1, 3).tolist():
        steps[episode].add(step)
    assert all(max(seen) == len(seen) - 1 for seen in steps.values())
    return sum(len(seen) < 20 for seen in steps.values())


@torch.no_grad()
def values_after(policy, buffer, after):
    rows, state = torch.tensor(after).flatten(0, 1), ()
    if hasattr(buffer, "hidden_states_vf"):
        stored = (
            torch.tensor(part).transpose(0, 1).flatten(1, 2)
            for part in (buffer.hidden_states_vf, buffer.cell_states_vf)
        )
        goes_on = torch.tensor(buffer.observations[..., 1] > 0).reshape(1, -1, 1)
        before = torch.tensor(buffer.observations).flatten(0, 1)
        state = policy.lstm_critic(before[None], tuple(part * goes_on for part in stored))[1], torch.zeros(len(rows))
    return policy.predict_values(rows, *state).numpy().reshape(after.shape[:2])


def check_rollout_buffers(seen, pace="even"):
    """The buffer holds no next observation, so the rewards must show that the right one was bootstrapped from."""
    policy, cuts = seen.model.policy, 0
    for buffer, weights, following in zip(seen.rollouts, seen.weights, seen.steps[31::32], strict=True):
        policy.load_state_dict(weights)
        before, choices = buffer.observations, buffer.actions[..., 0]
        after = np.stack([before[..., 0], before[..., 1] + 1, choices], -1).astype(np.float32)
        ended = np.vstack([buffer.episode_starts[1:] == 1, following["dones"]])
        terminated = (before[..., 1] == 19) & (before[..., 0] % 2 == 0)
        values = values_after(policy, buffer, after)
        rewards = buffer.rewards - (ended & ~terminated) * seen.model.gamma * values
        order = "episodes" if pace == "even" else "runs"
        assert not wrong_rows(before, choices, rewards, after, terminated, ended, order).any()
        if pace == "even":
            np.testing.assert_array_equal(buffer.episode_starts, before[..., 1] == 0)
        cuts += (ended & (before[..., 1] < 19)).sum()
    return cuts if pace == "even" else count_cuts(np.array([buffer.observations for buffer in seen.rollouts]))
