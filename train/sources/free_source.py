"""`pace=free`: whichever steps are finished first, from replicas that go on while the learner updates."""

import time
from typing import Any

import numpy as np
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ...workers.acting.fragments import Fragment, FragmentRequest
from ...workers.acting.free_collector import Order
from ...workers.acting.scheduler import TimeSpent
from ...workers.internals.sb3_internals import AlgorithmInternals
from ...workers.policies.probing import ActingStyle
from ...workers.worker import Worker
from .fragment_source import MAX_BLOCK
from .mixed_source import MixedSource
from .shares import Allowances, ReplicaWeights

# The steps for each replica that an off-policy run may be ahead of its learner, however short its rollouts are.
LEAST_LEAD = 4
# The same for a real-time world, whose further steps would be lost.
REAL_TIME_LEAD = 1024
# The bounds of one round's wait for more steps.
SHORTEST_WAIT_S, LONGEST_WAIT_S = 0.0005, 0.25
# Replies come one by one, so actors answer few rows at a time.
FEW_ROWS = 8
# From this many weights on, they answer one. BLAS would copy the weights for two, and take four times as long.
LARGE_NETWORK = 100_000


class FreeSource(MixedSource):
    """A source that keeps the workers collecting, up to one rollout beyond the one that is being fetched.

    So the steps of a rollout were chosen by the learner's weights, or by those before the last update.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._allowances = Allowances(self._pool.shards)
        self._weights = ReplicaWeights(self._pool.replicas)
        # The steps that came lately in rounds that waited, and how long those took.
        self._recent_steps = self._recent_s = 0.0

    def stop(self) -> None:
        self._trade(Order(None, self._version, 0), 0)

    def _acting_style(self) -> ActingStyle:
        if self._pool.is_crowd:
            return super()._acting_style()
        rows, gathers = min(len(self._pool.shards[0]), MAX_BLOCK), self._pool.ask_one(Worker.overlaps)
        if gathers:
            size = sum(parameter.numel() for parameter in self._model.policy.parameters())
            rows = min(rows, FEW_ROWS if size < LARGE_NETWORK else 1)
        return ActingStyle(rows, True, isinstance(self._model, OnPolicyAlgorithm), gathers)

    def _weigh(self, raw: Fragment) -> np.ndarray:
        return self._weights.after(raw.streams() % self._pool.replicas)

    def _fill_backlog(self, request: FragmentRequest, wanted: int) -> None:
        """The first round publishes the weights, and does not wait."""
        limit, start, times = self._limit(wanted), time.perf_counter(), list[TimeSpent]()
        informed, wait_s = None, 0.0
        while not times or len(self._backlog) < wanted:
            # A worker that has been replaced needs the request again.
            order = Order(None if informed == self._pool.generations else request, self._version, wait_s)
            informed, before, began = list(self._pool.generations), len(self._backlog), time.perf_counter()
            times.append(self._trade(order, limit - before))
            if wait_s:
                self._recent_steps = 0.7 * self._recent_steps + len(self._backlog) - before
                self._recent_s = 0.7 * self._recent_s + time.perf_counter() - began
            expected_s = (wanted - len(self._backlog)) * self._recent_s / max(self._recent_steps, 1)
            wait_s = min(max(expected_s, SHORTEST_WAIT_S), LONGEST_WAIT_S)
        self._note_times(time.perf_counter() - start, TimeSpent(*map(sum, zip(*times, strict=True))))

    def _trade(self, order: Order, allowance: int) -> TimeSpent:
        deliveries = self._pool.trade(order, self._allowances.share_out(allowance))
        if all(delivery.exhaustion for delivery in deliveries) and (error := deliveries[0].exhaustion):
            raise error
        self._allowances.settle(deliveries)
        self._backlog.add(delivery.fragment for delivery in deliveries)
        return TimeSpent.mean(delivery.times for delivery in deliveries)

    def _limit(self, wanted: int) -> int:
        """How many steps may be begun and not yet fetched."""
        model, replicas = self._model, self._pool.columns
        least_lead = REAL_TIME_LEAD if self._pool.recipe.period_s else LEAST_LEAD
        lead = wanted if isinstance(model, OnPolicyAlgorithm) else max(wanted, least_lead * replicas)
        # Near the end there is room for one step of each replica that may never come, and no more.
        rollouts_left = max(-((model.num_timesteps - AlgorithmInternals(model).total_steps) // wanted), 1)
        return min(wanted + lead, rollouts_left * wanted + replicas)

    def _note_times(self, waited_s: float, times: TimeSpent) -> None:
        """The workers' time overlaps the learner's, so only the learner's wait is split as theirs is."""
        self.record.add(waited_s, times)
        self._stopwatch.add({part: waited_s * seconds / sum(times) for part, seconds in times._asdict().items()})
