"""What fetching fragments from the workers takes at either pace, and normalising them as VecNormalize would."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import cloudpickle
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from ...envs.errors import GymwireError
from ...workers.acting.fragments import Fragment, FragmentRequest
from ...workers.batches import Batch, by_key, each
from ...workers.policies.preprocessing import ObservationPreprocessor, moments_of, observation_statistics
from ...workers.policies.probing import ActingStyle, RecentObservations
from ...workers.policies.weight_source import WeightSource
from ...workers.pool import Pool
from ..stopwatch import Stopwatch
from .advice import PaceRecord
from .rollout import Rollout

# The most rows that an actor computes at once, for replicas that each ask in their own time.
MAX_BLOCK = 32


class FragmentSource(ABC):
    """A learner's source of steps. `is_observed` says that code of the user's may see them or change the policy."""

    def __init__(
        self, model: BaseAlgorithm, pool: Pool, recent: RecentObservations, stopwatch: Stopwatch, is_observed: bool
    ) -> None:
        self._model, self._pool, self._recent, self._stopwatch = model, pool, recent, stopwatch
        self._env = model.env
        self.is_observed = self.wants_infos = is_observed
        deploy = functools.partial(pool.deploy, "training")
        self.weight_source = WeightSource(model, self._acting_style(), recent, deploy, is_observed)
        self.transpose = ObservationPreprocessor(model).transpose
        self.record = PaceRecord()

    def fetch(self, steps: int, first_step: int = 0, random_chances: Sequence[float] | None = None) -> Rollout:
        """This many steps for each replica, after the `first_step` that the same rollout already has."""
        if self._model.env is not self._env:
            raise GymwireError(
                "The model's env was replaced during training, which the workers cannot follow. Use env.wrappers, or "
                "wrap it in the algorithm's constructor."
            )
        rollout = self._fetch(steps, first_step, random_chances)
        self.record.steps += len(rollout.raw)
        if normalizer := self._model.get_vec_normalize_env():
            _scale_rewards(rollout, normalizer)
        return rollout

    @abstractmethod
    def stop(self) -> None:
        """No more will be fetched."""

    @abstractmethod
    def _acting_style(self) -> ActingStyle: ...

    @abstractmethod
    def _fetch(self, steps: int, first_step: int, random_chances: Sequence[float] | None) -> Rollout: ...

    def _request(self, steps: int, first_step: int, random_chances: Sequence[float] | None) -> FragmentRequest:
        weights, noise = self.weight_source.weights(), self._model.action_noise
        pickled = cloudpickle.dumps(noise) if noise else None
        return FragmentRequest(steps, weights, first_step, self.wants_infos, random_chances, pickled)

    def _as_seen(self, raw: Fragment) -> Fragment:
        both = raw.observations, raw.last_observations
        if moments := moments_of(self._model):
            preprocess = self.weight_source.preprocess
            observations, last = (each(torch.Tensor.numpy, preprocess(part, moments)) for part in both)
        elif self.weight_source.preprocess.transposes:
            observations, last = map(self.transpose, both)
        else:
            return raw
        return dataclasses.replace(raw, observations=observations, last_observations=last)

    def _moving_statistics(self) -> dict[str, RunningMeanStd]:
        normalizer = self._model.get_vec_normalize_env()
        return observation_statistics(normalizer) if normalizer and normalizer.training else {}

    def _start_statistics(self) -> int | None:
        """The observations that they have seen, which are at least the first ones. None if there are none to keep."""
        if not (statistics := self._moving_statistics()):
            return None
        running = next(iter(statistics.values()))
        if running.count < 1:
            self._add_to_statistics(self._pool.observe())
        return int(running.count)

    def _add_to_statistics(self, observations: Batch) -> None:
        for key, running in self._moving_statistics().items():
            running.update(by_key(observations)[key].astype(np.float64))


def _scale_rewards(rollout: Rollout, normalizer: VecNormalize) -> None:
    """By the spread of each stream's discounted return."""
    if (more := rollout.stream_limit - len(normalizer.returns)) > 0:
        normalizer.returns = np.pad(normalizer.returns, (0, more))
    rewards, returns = rollout.raw.rewards, normalizer.returns
    discounts, scaled = ~rollout.raw.episode_starts() * normalizer.gamma, np.empty_like(rewards)
    for replicas, rows in rollout.turns():
        paid = rewards[rows]
        if normalizer.training:
            returns[replicas] = discounted = returns[replicas] * discounts[rows] + paid
            normalizer.ret_rms.update(discounted)
        scaled[rows] = normalizer.normalize_reward(paid)
    rollout.rewards[:] = rollout.by_step(scaled)
