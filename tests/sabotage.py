"""Killing workers and simulators, and checking the ledger's rows afterwards."""

import os
import signal

import numpy as np
import psutil
from toys import Spy

from gymwire.envs.examples.ledger import wrong_rows


class Saboteur(Spy):
    """Sends a signal to a worker or simulator before the given rollouts."""

    def __init__(self, victim, at, name="SIGKILL"):
        super().__init__()
        self.victim, self.at, self.signal = victim, at, signal.Signals[name]

    def _on_rollout_start(self):
        super()._on_rollout_start()
        if len(self.weights) in self.at:
            worker = psutil.Process(
                self.training_env.unwrapped.pool.call("apply", lambda _: os.getpid(), own={0: ([0],)})[0][0]
            )
            simulators = [child for child in worker.children() if "ledger" in child.cmdline()]
            (worker if self.victim == "worker" else simulators[0]).send_signal(self.signal)


def saboteur(victim, at, name="SIGKILL"):
    return f"callbacks=[{{_target_:sabotage.Saboteur,victim:{victim},at:{at},name:{name}}}]"


def check_replay_buffer(buffer):
    size = buffer.size()
    dones, timeouts = buffer.dones[:size] == 1, buffer.timeouts[:size] == 1
    arrays = (
        buffer.observations[:size],
        buffer.actions[:size, :, 0],
        buffer.rewards[:size],
        buffer.next_observations[:size],
    )
    assert not wrong_rows(*arrays, dones & ~timeouts, dones).any()
    return int((dones & (buffer.observations[:size, :, 1] < 19)).sum())


def check_rollout_buffers(seen):
    """The buffer holds no next observation, so the rewards must show that the right one was bootstrapped from."""
    policy, cuts = seen.model.policy, 0
    for buffer, weights, following in zip(seen.rollouts, seen.weights, seen.steps[31::32], strict=True):
        policy.load_state_dict(weights)
        before, choices = buffer.observations, buffer.actions[..., 0]
        after = np.stack([before[..., 0], before[..., 1] + 1, choices], -1).astype(np.float32)
        ended = np.vstack([buffer.episode_starts[1:] == 1, following["dones"]])
        terminated = (before[..., 1] == 19) & (before[..., 0] % 2 == 0)
        values = (
            policy.predict_values(policy.obs_to_tensor(after.reshape(-1, 3))[0]).detach().numpy().reshape(ended.shape)
        )
        rewards = buffer.rewards - (ended & ~terminated) * seen.model.gamma * values
        assert not wrong_rows(before, choices, rewards, after, terminated, ended).any()
        np.testing.assert_array_equal(buffer.episode_starts, before[..., 1] == 0)
        cuts += (ended & (before[..., 1] < 19)).sum()
    return cuts
