"""An agent's place in a world with many."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..worlds.replica import Replica
from ..worlds.tally import EpisodeTally


class Seat:
    """One stream of a crowd, which is taken by one agent's episode after another.

    It has those attributes of a replica that a stream's consumer reads. Its `index` leaves the replica's own as the
    remainder, when it is divided by the run's number of replicas.
    """

    agent: Hashable
    mask: np.ndarray | None = None
    state: Any = 0

    def __init__(self, replica: Replica, number: int) -> None:
        self._replica, self.number, self.index = replica, number, number * replica.spec.replicas + replica.index
        self.observation: Any = None
        self.length = 0
        self.tally = EpisodeTally()

    @property
    def rng(self) -> np.random.Generator:
        return self._replica.rng
