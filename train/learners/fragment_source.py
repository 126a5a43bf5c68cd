"""Fetching fragments from the workers, and normalising them as VecNormalize would."""

import dataclasses
import functools
import sys
from collections.abc import Sequence

import cloudpickle
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from ...envs.errors import GymwireError
from ...workers.acting.fragments import Fragment, FragmentRequest
from ...workers.batches import Batch, by_key, each, take
from ...workers.internals.sb3_internals import add_to_returns
from ...workers.policies.preprocessing import ObservationPreprocessor, moments_of, observation_statistics
from ...workers.policies.probing import RecentObservations
from ...workers.policies.weight_source import WeightSource
from ...workers.pool import Pool
from ..stopwatch import Stopwatch
from .rollout import Rollout


class FragmentSource:
    """A learner's source of steps. `is_observed` says that code of the user's may see them or change the policy."""

    def __init__(
        self, model: BaseAlgorithm, pool: Pool, recent: RecentObservations, stopwatch: Stopwatch, is_observed: bool
    ) -> None:
        self._model, self._pool, self._recent, self._stopwatch = model, pool, recent, stopwatch
        self._env = model.env
        self.is_observed = self.wants_infos = is_observed
        deploy = functools.partial(pool.deploy, "training")
        self.weight_source = WeightSource(model, len(pool.shards[0]), recent, deploy, is_observed, explores=True)
        self.transpose = ObservationPreprocessor(model).transpose

    def fetch(self, steps: int, first_step: int = 0, random_chances: Sequence[float] | None = None) -> Rollout:
        """These steps from every replica, after the `first_step` that the same rollout already has.

        Young statistics move a lot with each step, so no part of a fragment is longer than all before it.
        """
        if self._model.env is not self._env:
            raise GymwireError(
                "The model's env was replaced during training, which the workers cannot follow. Use env.wrappers, or "
                "wrap it in the algorithm's constructor."
            )
        rollout, done = None, 0
        while done < steps:
            end = min(steps, done + self._steps_seen())
            part = self._fetch_part(end - done, first_step + done, random_chances and random_chances[done:end])
            if rollout:
                part = Rollout(rollout.raw.then(part.raw), rollout.seen.then(part.seen), part.replicas)
            rollout, done = part, end
        assert rollout
        if normalizer := self._model.get_vec_normalize_env():
            _scale_rewards(rollout, normalizer)
        return rollout

    def _steps_seen(self) -> int:
        """By each replica, according to the observation statistics. Without any, there is no limit."""
        if not (statistics := self._moving_statistics()):
            return sys.maxsize
        running = next(iter(statistics.values()))
        if running.count < 1:
            self._add_to_statistics(self._pool.observe())
        return max(int(running.count) // self._model.n_envs, 1)

    def _fetch_part(self, steps: int, first_step: int, random_chances: Sequence[float] | None) -> Rollout:
        model, weights = self._model, self.weight_source.weights()
        noise = cloudpickle.dumps(model.action_noise) if model.action_noise else None
        raw, times = self._pool.collect(
            FragmentRequest(steps, weights, first_step, self.wants_infos, random_chances, noise)
        )
        self._stopwatch.add(times._asdict())
        # With the statistics that the workers had, which are only then brought up to date.
        rollout = Rollout(raw, self._as_seen(raw), model.n_envs)
        self._recent.add(take(raw.last_observations, rollout.lasts))
        if self._moving_statistics():
            self._add_to_statistics(each(lambda part: part[1:].reshape(-1, *part.shape[2:]), rollout.raw_timeline))
        return rollout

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

    def _add_to_statistics(self, observations: Batch) -> None:
        for key, running in self._moving_statistics().items():
            running.update(by_key(observations)[key].astype(np.float64))


def _scale_rewards(rollout: Rollout, normalizer: VecNormalize) -> None:
    normalizer.returns[rollout.starts] = 0
    for step, (rewards, dones) in enumerate(zip(rollout.raw_rewards, rollout.dones, strict=True)):
        if normalizer.training:
            add_to_returns(normalizer, rewards)
        rollout.rewards[step] = normalizer.normalize_reward(rewards)
        normalizer.returns[dones] = 0
