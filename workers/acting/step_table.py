"""Where a worker's streams keep their steps until they are handed over."""

from typing import Any

import numpy as np

from ..batches import Batch, allocate, each, setter
from .actor import ActorPlan


class StepTable:
    """Arrays with a slot for each observation, and for the step that is taken from it. They grow as needed."""

    def __init__(self, plan: ActorPlan) -> None:
        self.observations: Batch = allocate(plan.observation_space, 0)
        self.actions: np.ndarray = allocate(plan.action_space, 0)
        self.masks = np.zeros((0, plan.mask_width), bool)
        # Tuples, as a fragment's `BEHAVIOUR` has them.
        self.behaviour: list[Any] = []
        self._free: list[int] = []

    def add(self, observation: Any) -> int:
        """The slot that now holds a copy of it."""
        if not self._free:
            self._grow()
        slot = self._free.pop()
        self._set_observation(slot, observation)
        return slot

    def release(self, slots: list[int]) -> None:
        self._free += slots

    def _grow(self) -> None:
        size = len(self.actions)
        more = size // 2 + 8

        def grown(array: np.ndarray) -> np.ndarray:
            return np.concatenate([array, np.zeros((more, *array.shape[1:]), array.dtype)])

        self.observations, self.actions, self.masks = each(grown, (self.observations, self.actions, self.masks))
        self._set_observation = setter(self.observations)
        self.behaviour += [None] * more
        self._free += range(size, size + more)
