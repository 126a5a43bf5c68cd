"""Policies and checkpoints. Each is SB3's own zip file with a few more members, and opens without pickle."""

import contextlib
import json
import pickle
import random
import shutil
import zipfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.save_util import load_from_zip_file

from ....envs.errors import GymwireError
from ....workers.batches import Batch
from ....workers.internals.sb3_internals import COUNTERS, AlgorithmInternals
from ....workers.policies.preprocessing import observation_statistics
from ..folder import FORMAT, check_format, replacing
from .network import computes_as_saved, read_probe, restore_network, write_network
from .pickled_secrets import save_without_secrets
from .replay import restore_replay, write_replay

CARD, STATE = "gymwire/policy.json", "gymwire/state.json"
_COUNTERS = ("num_timesteps", "exploration_rate", *COUNTERS)
# What a callback may have changed in a VecNormalize, and a policy's input depends on.
_NORMALISER_SETTINGS = ("norm_obs", "clip_obs", "epsilon")
_DIFFERS = (
    "does not compute what it did when it was saved. The network's code has changed since, or it depends on something "
    "that is not stored: a secret, a file, a hook, or a global or class attribute that a callback had set."
)


def save(
    path: Path, model: BaseAlgorithm, card: dict[str, Any], observations: Batch, job_state: dict[str, Any] | None = None
) -> None:
    """A policy, or with `job_state` a checkpoint. `card` says what the policy was trained on.

    What the policy makes of the `observations` is stored with it, and checked when it is loaded.
    """
    card, normalizer = {"format": FORMAT, **card, "steps": model.num_timesteps}, model.get_vec_normalize_env()
    card["statistics"] = {
        name: {"mean": running.mean.tolist(), "var": running.var.tolist(), "count": running.count}
        for name, running in _statistics(model).items()
    }
    card["normaliser"] = {name: getattr(normalizer, name) for name in _NORMALISER_SETTINGS if normalizer}
    with replacing(path) as file:
        save_without_secrets(model, file)
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(CARD, json.dumps(card, ensure_ascii=False))
            write_network(archive, model, observations)
            if job_state is not None:
                learner = _learner_state(model) | {
                    "replay": write_replay(archive, getattr(model, "replay_buffer", None))
                }
                archive.writestr(STATE, json.dumps({**job_state, "learner": learner}, default=float))


def amend_card(path: Path, entries: dict[str, Any], copy: Path | None = None) -> None:
    """In the file itself, or in a `copy` of it."""
    card = read(path) | entries
    with zipfile.ZipFile(path) as old, replacing(copy or path) as file, zipfile.ZipFile(file, "w") as new:
        new.writestr(CARD, json.dumps(card, ensure_ascii=False))
        for name in old.namelist():
            if name != CARD:
                with old.open(name) as source, new.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)


def read(path: Path, member: str = CARD) -> dict[str, Any]:
    with _readable(path), zipfile.ZipFile(path) as archive:
        check_format(json.loads(archive.read(CARD)).get("format"), path)
        return json.loads(archive.read(member))


def seed_of(path: Path) -> int:
    """The seed that the policy was first built from."""
    return read(path, "data").get("seed") or 0


def load_policy(path: Path, model: BaseAlgorithm, may_differ: bool = False) -> tuple[Batch | None, bool]:
    """Into a model that was built from the same settings: weights, optimisers, other data and normalisation.

    Returns the observations that it was checked on, which format 1 lacks, and whether it passed.
    """
    card = read(path)
    with _readable(path), zipfile.ZipFile(path) as archive:
        # First, since it brings any parameter or buffer that was None or had another shape when it was built.
        restore_network(archive, model)
        _, parameters, variables = load_from_zip_file(path, load_data=False, device=model.device)
        model.set_parameters(parameters)  # pyright: ignore[reportArgumentType]
        probe = read_probe(archive)
    for name, value in (variables or {}).items():
        getattr(model, name).data.copy_(value.data)
    for name in card.get("normaliser", {}).keys() & _NORMALISER_SETTINGS:
        setattr(model.get_vec_normalize_env(), name, card["normaliser"][name])
    for name, running in _statistics(model).items():
        stored = card["statistics"][name]
        running.mean, running.var, running.count = np.array(stored["mean"]), np.array(stored["var"]), stored["count"]
    agrees = probe is None or computes_as_saved(model, probe)
    if not (agrees or may_differ):
        raise GymwireError(f"The policy in {path} {_DIFFERS}")
    return probe and probe.observations, agrees


def restore(path: Path, model: Any, may_differ: bool) -> list[str]:
    """All of a checkpoint that belongs to the learner. Returns a sentence for each thing that did not come back."""
    remarks = []
    if not load_policy(path, model, may_differ)[1]:
        remarks.append(f"Unless a callback restores it, the policy {_DIFFERS}")
    state = read(path, STATE)["learner"]
    vars(model).update(state["counters"])
    window = AlgorithmInternals(model).stats_window
    model.ep_info_buffer, model.ep_success_buffer = deque(state["episodes"], window), deque(state["successes"], window)
    if state["replay"]:
        with _readable(path), zipfile.ZipFile(path) as archive:
            restore_replay(archive, model.replay_buffer, state["replay"])
    elif hasattr(model, "learning_starts") and model.num_timesteps:
        remarks.append(
            f"The checkpoint does not hold the {type(model.replay_buffer).__name__}, which could not be stored "
            f"without pickle. The run fills a new one, and warms up for {model.learning_starts:,} steps again."
        )
        model.learning_starts += model.num_timesteps

    version, words, gaussian = state["random"]["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(state["random"]["numpy"]))
    torch.set_rng_state(torch.tensor(list(bytes.fromhex(state["random"]["torch"])), dtype=torch.uint8))
    if model.device.type == "cuda" and "cuda" in state["random"]:
        torch.cuda.set_rng_state(torch.tensor(state["random"]["cuda"], dtype=torch.uint8), model.device)
    return remarks


def _learner_state(model: BaseAlgorithm) -> dict[str, Any]:
    logger = model.logger
    generators: dict[str, Any] = {
        "python": random.getstate(),
        "numpy": [np.asarray(part).tolist() for part in np.random.get_state()],
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }
    if model.device.type == "cuda":
        generators["cuda"] = torch.cuda.get_rng_state(model.device).tolist()
    return {
        "counters": {name: getattr(model, name) for name in _COUNTERS if hasattr(model, name)},
        "episodes": [
            {key: entry[key] for key in ("r", "l", "wrapped_r") if key in entry} for entry in model.ep_info_buffer or ()
        ],
        "successes": list(map(bool, model.ep_success_buffer or ())),
        # An update's figures are logged with the next rollout's.
        "unlogged": {
            key: (value, logger.name_to_excluded[key])
            for key, value in logger.name_to_value.items()
            if isinstance(value, int | float | np.number)
        },
        "random": generators,
    }


def _statistics(model: BaseAlgorithm) -> dict[str, RunningMeanStd]:
    normalizer = model.get_vec_normalize_env()
    named = {f"observation/{key}".rstrip("/"): each for key, each in observation_statistics(normalizer).items()}
    return {**named, "return": normalizer.ret_rms} if normalizer else {}


@contextlib.contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, KeyError, ValueError, RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise GymwireError(f"Cannot load {path}: {type(error).__name__}: {error}") from None
