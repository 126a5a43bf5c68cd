"""A replay buffer in a checkpoint."""

import zipfile
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from ....envs.scrubbing import is_secret
from ....workers.batches import by_key
from ....workers.policies.network_state import State, restore_state, state_of
from ...learners.replay_buffers import cut_all_episodes
from .members import read_arrays, read_state, write_arrays, write_state

_TRANSITIONS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
# All else that it holds, such as HER's episode bounds or a subclass's priorities.
_REST = "gymwire/replay/rest"


def write_replay(archive: zipfile.ZipFile, buffer: Any) -> tuple[int, bool] | None:
    """Returns the buffer's position and whether it is full, or None if it holds something that cannot be stored."""
    if not isinstance(buffer, ReplayBuffer):
        return None
    rest = _rest_of(buffer)
    # With `optimize_memory_usage`, the row after the newest holds its next observation.
    rows = 0 if rest.unknown else buffer.size() + buffer.optimize_memory_usage
    for name, array in _transitions(buffer):
        write_arrays(archive, name, [array[:rows]])
    write_state(archive, _REST, rest)
    return None if rest.unknown else (buffer.pos, buffer.full)


def restore_replay(archive: zipfile.ZipFile, buffer: Any, position: tuple[int, bool]) -> None:
    if rest := read_state(archive, _REST):
        restore_state(buffer, rest)
    buffer.pos, buffer.full = position
    for name, array in _transitions(buffer):
        (stored,) = read_arrays(archive, name, 1)
        array[: len(stored)] = stored
    cut_all_episodes(buffer)


def _transitions(buffer: ReplayBuffer) -> Iterator[tuple[str, np.ndarray]]:
    for name in _TRANSITIONS:
        for at, array in enumerate(by_key(getattr(buffer, name, {})).values()):
            yield f"gymwire/replay/{name}.{at}.npy", array


def _rest_of(buffer: ReplayBuffer) -> State:
    # HER fills `infos` only when it is told to.
    elsewhere = (*_TRANSITIONS, *(() if getattr(buffer, "copy_info_dict", True) else ("infos",)))
    left_out = {
        id(value)
        for name, value in vars(buffer).items()
        if name in elsewhere or callable(value) or isinstance(value, gymnasium.Space | torch.device | VecEnv)
    }
    return state_of(buffer, left_out, is_secret)
