"""From an env's observations to a policy's inputs."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from ..batches import Batch, allocate, by_key, each


def observation_statistics(normalizer: VecNormalize | None) -> dict[str, RunningMeanStd]:
    return by_key(normalizer.obs_rms) if normalizer and normalizer.norm_obs else {}


class ObservationPreprocessor:
    """The transposing and normalising that SB3's VecEnv wrappers would do to an env's observations."""

    def __init__(self, model: BaseAlgorithm) -> None:
        assert model.env
        self.space = model.env.unwrapped.observation_space
        raw, seen = (by_key(allocate(space, 0)) for space in (self.space, model.observation_space))
        self._transposed = {key for key in raw if raw[key].shape != seen[key].shape}
        self.transposes = bool(self._transposed)
        normalizer = model.get_vec_normalize_env()
        self._clip, self._epsilon = (normalizer.clip_obs, normalizer.epsilon) if normalizer else (0, 0)

    def transpose(self, observations: Batch) -> Batch:
        """Channels first. For arrays or tensors with any leading axes."""
        if not self.transposes:
            return observations
        turned = {
            key: part.swapaxes(-1, -3).swapaxes(-1, -2) if key in self._transposed else part
            for key, part in by_key(observations).items()
        }
        return turned.get("", turned)

    def __call__(self, observations: Batch, moments: dict[str, Any]) -> Batch:
        """Tensors, transposed and normalised with `moments`."""
        seen = by_key(self.transpose(each(torch.as_tensor, observations)))
        for key, part in seen.items():
            if f"mean/{key}" in moments:
                mean, variance = (torch.as_tensor(moments[f"{name}/{key}"]) for name in ("mean", "var"))
                seen[key] = ((part - mean) / (variance + self._epsilon).sqrt()).clamp(-self._clip, self._clip).float()
        return seen.get("", seen)


def moments_of(model: BaseAlgorithm) -> dict[str, np.ndarray]:
    statistics = observation_statistics(model.get_vec_normalize_env())
    return {f"{name}/{key}": getattr(running, name) for key, running in statistics.items() for name in ("mean", "var")}
