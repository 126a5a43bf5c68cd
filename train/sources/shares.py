"""Replicas that are not equally fast: sharing the steps out among the workers, and making up for the slow ones."""

import math
from collections.abc import Sequence

import numpy as np

from ...workers.acting.free_collector import Delivery

# A replica's share of the steps is judged over about this many for each, so that a long reset does not move it.
MEMORY_STEPS = 1000
# Added to each replica's count, so that its first few steps say little.
PRIOR_STEPS = 16
MAX_WEIGHT = 8
# The part of an allowance that goes by a worker's replicas. The rest goes by what it has delivered lately.
EVEN_PART = 0.25


class Allowances:
    """How many steps each worker may begin. Together they never exceed what `share_out` is given.

    A worker may use its old allowance until it hears of a lower one, so the difference is given away a round later.
    """

    def __init__(self, shards: Sequence[range]) -> None:
        self._even = [len(shard) / shards[-1].stop for shard in shards]
        self._shares, self._total = self._even, 1
        # What each may have begun by now, and not delivered.
        self._held = [0] * len(shards)
        self._given = list(self._held)
        # The steps in flight of each worker whose last delivery was empty, though it had some or could have.
        self._stalled: dict[int, int] = {}

    def share_out(self, total: int) -> list[int]:
        if total <= 0:
            self._given = [0] * len(self._held)
            return self._given
        held, self._total = self._held, total
        parts = zip(self._even, self._shares, strict=True)
        due = [math.ceil(self._total * (EVEN_PART * even + (1 - EVEN_PART) * share)) for even, share in parts]
        for worker, in_flight in self._stalled.items() if 0 in self._given else ():
            due[worker] = min(due[worker], in_flight)
        spare = max(total - sum(held), 0)
        for worker in sorted(
            range(len(due)), key=lambda worker: held[worker] / due[worker] if due[worker] else math.inf
        ):
            self._given[worker] = min(due[worker], held[worker] + spare)
            spare -= max(self._given[worker] - held[worker], 0)
        return self._given

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        counts = [len(delivery.fragment) for delivery in deliveries]
        self._held = [
            max(given - count, delivery.in_flight)
            for given, count, delivery in zip(self._given, counts, deliveries, strict=True)
        ]
        empty = ((at, each.in_flight) for at, each in enumerate(deliveries) if not counts[at])
        self._stalled = {at: in_flight for at, in_flight in empty if in_flight or self._given[at]}
        memory = 2 * self._total
        self._shares = [
            (share * memory + count) / (memory + sum(counts)) for share, count in zip(self._shares, counts, strict=True)
        ]


class ReplicaWeights:
    """How much one step of each replica must count, for all replicas to count alike."""

    def __init__(self, replicas: int) -> None:
        self._counts = np.zeros(replicas)

    def after(self, streams: np.ndarray) -> np.ndarray:
        """The weights, once the steps of these streams have been counted too."""
        replicas = len(self._counts)
        self._counts *= math.exp(-len(streams) / (replicas * MEMORY_STEPS))
        self._counts += np.bincount(streams, minlength=replicas)
        # A replica that has no client is not a slow one.
        mean = self._counts[self._counts >= 1].mean()
        return np.minimum((mean + PRIOR_STEPS) / (self._counts + PRIOR_STEPS), MAX_WEIGHT)
