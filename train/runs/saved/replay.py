"""A replay buffer in a checkpoint."""

import zipfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from ....envs.scrubbing import is_secret
from ....workers.batches import by_key
from ....workers.policies.network_state import ObjectState, restore_state, state_of
from ...learners.replay_buffers import cut_all_episodes
from .members import read_arrays, read_state, write_arrays, write_state

_TRANSITIONS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
# All else that it holds, such as HER's episode bounds or a subclass's priorities.
_REST = "gymwire/replay/rest"
_INFOS = "gymwire/replay/infos"


def write_replay(archive: zipfile.ZipFile, buffer: Any) -> tuple[int, bool] | None:
    """Returns the buffer's position and whether it is full, or None if it holds something that cannot be stored."""
    if not isinstance(buffer, ReplayBuffer):
        return None
    rest, infos = _rest_of(buffer), _infos_of(buffer)
    is_whole = not (rest.unknown or infos.unknown)
    # With `optimize_memory_usage`, the row after the newest holds its next observation.
    rows = buffer.size() + buffer.optimize_memory_usage if is_whole else 0
    for name, array in _transitions(buffer):
        write_arrays(archive, name, [array[:rows]])
    write_state(archive, _REST, rest)
    write_state(archive, _INFOS, infos)
    return (buffer.pos, buffer.full) if is_whole else None


def restore_replay(archive: zipfile.ZipFile, buffer: Any, position: tuple[int, bool]) -> None:
    if rest := read_state(archive, _REST):
        restore_state(buffer, rest)
    if state := read_state(archive, _INFOS):
        holder = SimpleNamespace()
        restore_state(holder, state)
        for row, infos in enumerate(holder.infos):
            buffer.infos[row] = infos
    buffer.pos, buffer.full = position
    for name, array in _transitions(buffer):
        (stored,) = read_arrays(archive, name, 1)
        array[: len(stored)] = stored
    cut_all_episodes(buffer)


def _transitions(buffer: ReplayBuffer) -> Iterator[tuple[str, np.ndarray]]:
    for name in _TRANSITIONS:
        for at, array in enumerate(by_key(getattr(buffer, name, {})).values()):
            if isinstance(array, np.ndarray):
                yield f"gymwire/replay/{name}.{at}.npy", array


def _rest_of(buffer: ReplayBuffer) -> ObjectState:
    elsewhere = (*_TRANSITIONS, *(["infos"] if isinstance(buffer, HerReplayBuffer) else []))
    left_out = {
        id(value)
        for name, value in vars(buffer).items()
        if (name in elsewhere and _is_arrays(value))
        or callable(value)
        or isinstance(value, gymnasium.Space | torch.device | VecEnv)
    }
    return state_of(buffer, left_out, is_secret)


def _infos_of(buffer: ReplayBuffer) -> ObjectState:
    """HER keeps each step's info if it is told to."""
    has_infos = isinstance(buffer, HerReplayBuffer) and buffer.copy_info_dict
    infos = buffer.infos[: buffer.size()].tolist() if has_infos else []  # pyright: ignore[reportAttributeAccessIssue]
    return state_of(SimpleNamespace(infos=infos), is_secret=is_secret)


def _is_arrays(value: Any) -> bool:
    return all(isinstance(part, np.ndarray) for part in by_key(value).values())
