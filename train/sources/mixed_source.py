"""Rollouts whose columns are not replicas: the streams' steps lie end to end."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ...workers.acting.fragments import Fragment, FragmentRequest
from ...workers.batches import take
from ...workers.policies.probing import ActingStyle
from .backlog import Backlog
from .fragment_source import FragmentSource
from .rollout import MixedRollout

# A crowd's agents mostly ask all at once.
MAX_CROWD_BLOCK = 128


class MixedSource(FragmentSource):
    """A source that gathers steps in a backlog, and makes each rollout of the oldest."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._backlog, self._version = Backlog(), 0

    @abstractmethod
    def _fill_backlog(self, request: FragmentRequest, wanted: int) -> None: ...

    def _weigh(self, raw: Fragment) -> np.ndarray:
        """How much one step of each replica counts."""
        return np.ones(self._pool.replicas)

    def _acting_style(self) -> ActingStyle:
        """That for crowds, each of which is served by itself."""
        return ActingStyle(min(self._pool.agents, MAX_CROWD_BLOCK), True, isinstance(self._model, OnPolicyAlgorithm))

    def _fetch(self, steps: int, first_step: int, random_chances: Sequence[float] | None) -> MixedRollout:
        columns = self._pool.columns
        self._start_statistics()
        self._version += 1
        self._fill_backlog(self._request(steps, first_step, random_chances), steps * columns)
        raw = self._backlog.take_oldest(steps * columns).split_before(np.arange(columns) * steps)
        self._recent.add(take(raw.observations, slice(None, None, steps)))
        # The log-probabilities are the workers' own, so nothing has to be scaled as they scaled it.
        self._add_to_statistics(raw.observations)
        rollout = MixedRollout(raw, self._as_seen(raw), columns, self._weigh(raw))
        self._log_lag(self._version - rollout.versions)
        return rollout

    def _log_lag(self, lags: np.ndarray) -> None:
        logger = self._model.logger
        logger.record_mean("rollout/lag_mean", lags.mean().item())
        logger.record("rollout/lag_max", max(int(lags.max()), logger.name_to_value.get("rollout/lag_max", 0)))


class QuotaSource(MixedSource):
    """`pace=even` for crowds. Each has the same quota, and any surplus of its last turn is for the next rollout."""

    def stop(self) -> None:
        """The replicas stand still except while it fetches."""

    def _fill_backlog(self, request: FragmentRequest, wanted: int) -> None:
        if (missing := wanted - len(self._backlog)) > 0:
            start, quota = time.perf_counter(), -(-missing // self._pool.replicas)
            fragment, times, replica_seconds = self._pool.collect_quota(request, self._version, quota)
            self._stopwatch.add(times._asdict())
            self.record.add(time.perf_counter() - start, times, replica_seconds)
            self._backlog.add([fragment])
