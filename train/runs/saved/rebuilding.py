"""Turning a saved policy into an SB3 model again, without unpickling."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ....envs.adapters.fitting import Fitted
from ....envs.spaces.storage import load_space
from ....workers.batches import allocate, setter
from ....workers.policies.probing import RecentObservations
from ....workers.randomness import seeded_globally
from ...config.algorithm import Algorithm
from ...config.spaces_only import SpacesOnlyEnv
from ...learners.build import build_model
from . import archives
from .card import layout_of

# A policy that will not train needs none of these, so the code that they name is never run.
_FOR_TRAINING = ("learning_rate", "clip_range", "clip_range_vf", "action_noise")
_FOR_BUFFERS = ("replay_buffer_class", "replay_buffer_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs")


class Rebuilt(NamedTuple):
    """A stored policy as an SB3 model, with the fitting of its spaces and observations to check its actors on."""

    model: Any
    fitted: Fitted
    recent: RecentObservations


def rebuild(file: Path, card: dict[str, Any]) -> Rebuilt:
    """Built from its card and its seed, given its data, and checked."""
    section = {
        key: value
        for key, value in card["algo"].items()
        if key not in _FOR_BUFFERS and not (key in _FOR_TRAINING and isinstance(value, dict))
    }
    algorithm, fitted = Algorithm(section), Fitted(SpacesOnlyEnv(*map(load_space, card["spaces"])), layout_of(card))
    stand_in = SpacesOnlyEnv(fitted.observation_space, fitted.action_space).vectorised()
    # It will not train, so it needs no buffer worth the name.
    small = {"buffer_size": 1, "train_freq": 1, "optimize_memory_usage": False}
    changes = small if issubclass(algorithm.cls, OffPolicyAlgorithm) else {}
    seed = archives.seed_of(file)
    with seeded_globally(seed), warnings.catch_warnings(action="ignore"):
        model = build_model(algorithm, stand_in, card["normalize"], None, "cpu", **changes)
    model.seed = seed
    observations, _ = archives.load_policy(file, model)
    if observations is None:
        stand_in.observation_space.seed(0)
        observations = allocate(stand_in.observation_space, 1)
        setter(observations)(0, stand_in.observation_space.sample())
    return Rebuilt(model, fitted, RecentObservations(observations))
