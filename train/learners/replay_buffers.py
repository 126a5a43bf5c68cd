"""Marking the end of episodes in a replay buffer that no step has ended."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer


def mark_cut(buffer: ReplayBuffer, replicas: np.ndarray) -> None:
    """These replicas start a new episode. Where the newest stored step did not end one, it is a truncation."""
    if buffer.size():
        newest = buffer.pos - 1
        cut = replicas & (buffer.dones[newest] == 0)
        buffer.dones[newest, cut] = buffer.timeouts[newest, cut] = 1


def cut_all_episodes(buffer: Any) -> None:
    """For a buffer of any class."""
    if hasattr(buffer, "truncate_last_trajectory"):
        with warnings.catch_warnings(action="ignore"):
            buffer.truncate_last_trajectory()
    elif isinstance(buffer, ReplayBuffer):
        # Without timeouts a cut looks like a termination, which is worse unless rows are read across it.
        reads_across = buffer.optimize_memory_usage or isinstance(buffer, NStepReplayBuffer)
        if buffer.handle_timeout_termination or reads_across:
            mark_cut(buffer, np.ones(buffer.n_envs, bool))
