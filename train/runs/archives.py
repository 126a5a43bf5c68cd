"""Policies and checkpoints. Each is SB3's own zip file with a few more members, and opens without pickle."""

import contextlib
import json
import pickle
import random
import zipfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.save_util import load_from_zip_file

from ...envs.errors import GymwireError
from ...workers.batches import by_key
from ...workers.heads import observation_statistics
from ..learners.off_policy import mark_cut
from .folder import FORMAT, check_format, replacing
from .pickled_secrets import save_without_secrets

CARD, STATE = "gymwire/policy.json", "gymwire/state.json"
_COUNTERS = (
    "num_timesteps",
    "_n_updates",
    "_episode_num",
    "_n_calls",
    "exploration_rate",
    "_current_progress_remaining",
)
_REPLAY_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def save(path: Path, model: BaseAlgorithm, card: dict[str, Any], job_state: dict[str, Any] | None = None) -> None:
    """A policy, or with `job_state` a checkpoint. `card` says what the policy was trained on."""
    card = {"format": FORMAT, **card, "steps": model.num_timesteps}
    card["statistics"] = {
        name: {"mean": running.mean.tolist(), "var": running.var.tolist(), "count": running.count}
        for name, running in _statistics(model).items()
    }
    with replacing(path) as file:
        save_without_secrets(model, file)
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(CARD, json.dumps(card, ensure_ascii=False))
            if job_state is not None:
                archive.writestr(STATE, json.dumps({**job_state, "learner": _learner_state(model)}, default=float))
                for name, array in _replay_arrays(model):
                    with archive.open(name, "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)


def read(path: Path, member: str = CARD) -> dict[str, Any]:
    with _readable(path), zipfile.ZipFile(path) as archive:
        check_format(json.loads(archive.read(CARD)).get("format"), path)
        return json.loads(archive.read(member))


def load_weights(path: Path, model: BaseAlgorithm) -> None:
    """Into a model that was built from the same settings: weights, optimisers and normalisation."""
    with _readable(path):
        _, parameters, variables = load_from_zip_file(path, load_data=False, device=model.device)
        model.set_parameters(parameters)  # pyright: ignore[reportArgumentType]
    for name, value in (variables or {}).items():
        getattr(model, name).data.copy_(value.data)
    stored = read(path)["statistics"]
    for name, running in _statistics(model).items():
        running.mean, running.var = np.array(stored[name]["mean"]), np.array(stored[name]["var"])
        running.count = stored[name]["count"]


def restore(path: Path, model: Any) -> None:
    """All of a checkpoint that belongs to the learner."""
    load_weights(path, model)
    state = read(path, STATE)["learner"]
    vars(model).update(state["counters"])
    model.ep_info_buffer = deque(state["episodes"], model._stats_window_size)
    model.ep_success_buffer = deque(state["successes"], model._stats_window_size)
    for key, (value, excluded) in state["unlogged"].items():
        model.logger.record(key, value, tuple(excluded))
    if buffer := _replay_buffer(model):
        buffer.pos, buffer.full = state["replay"]
        with _readable(path), zipfile.ZipFile(path) as archive:
            for name, array in _replay_arrays(model):
                with archive.open(name) as member:
                    array[:] = np.lib.format.read_array(member, allow_pickle=False)
        mark_cut(buffer, np.ones(buffer.n_envs, bool))
    elif hasattr(model, "learning_starts"):
        model.learning_starts += model.num_timesteps

    version, words, gaussian = state["random"]["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(state["random"]["numpy"]))
    torch.set_rng_state(torch.tensor(list(bytes.fromhex(state["random"]["torch"])), dtype=torch.uint8))
    if model.device.type == "cuda" and "cuda" in state["random"]:
        torch.cuda.set_rng_state(torch.tensor(state["random"]["cuda"], dtype=torch.uint8), model.device)


def _learner_state(model: BaseAlgorithm) -> dict[str, Any]:
    buffer, logger = _replay_buffer(model), model.logger
    generators: dict[str, Any] = {
        "python": random.getstate(),
        "numpy": [np.asarray(part).tolist() for part in np.random.get_state()],
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }
    if model.device.type == "cuda":
        generators["cuda"] = torch.cuda.get_rng_state(model.device).tolist()
    return {
        "counters": {name: getattr(model, name) for name in _COUNTERS if hasattr(model, name)},
        "episodes": [{"r": float(entry["r"]), "l": int(entry["l"])} for entry in model.ep_info_buffer or ()],
        "successes": list(map(bool, model.ep_success_buffer or ())),
        # An update's figures are logged with the next rollout's.
        "unlogged": {
            key: (value, logger.name_to_excluded[key])
            for key, value in logger.name_to_value.items()
            if isinstance(value, int | float | np.number)
        },
        "replay": buffer and (buffer.pos, buffer.full),
        "random": generators,
    }


def _statistics(model: BaseAlgorithm) -> dict[str, RunningMeanStd]:
    normalizer = model.get_vec_normalize_env()
    named = {f"observation/{key}".rstrip("/"): each for key, each in observation_statistics(normalizer).items()}
    return {**named, "return": normalizer.ret_rms} if normalizer else {}


def _replay_buffer(model: BaseAlgorithm) -> ReplayBuffer | None:
    """The buffer, if it is one whose whole state is known and in which a cut episode can be marked."""
    buffer: Any = getattr(model, "replay_buffer", None)
    is_stock = type(buffer) in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
    return buffer if is_stock and buffer.handle_timeout_termination else None


def _replay_arrays(model: BaseAlgorithm) -> Iterator[tuple[str, np.ndarray]]:
    if buffer := _replay_buffer(model):
        for name in _REPLAY_ARRAYS:
            for at, array in enumerate(by_key(getattr(buffer, name)).values()):
                yield f"gymwire/replay/{name}.{at}.npy", array[: buffer.size()]


@contextlib.contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, KeyError, ValueError, RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise GymwireError(f"Cannot load {path}: {type(error).__name__}: {error}") from None
