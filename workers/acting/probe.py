"""Real observations with the learner's answers to them, which an actor is checked against."""

from typing import NamedTuple

import numpy as np

from ..batches import Batch


class Probe(NamedTuple):
    """Real observations, and what the learner's policy makes of them.

    `readings` has a row for each: its continuous action, or the numbers that its choice is made from. Rounding may
    tip a choice itself either way.
    """

    observations: Batch
    noise: np.ndarray
    readings: np.ndarray
    # As a share of the largest reading, or of 1.
    tolerance: float

    def admits(self, readings: np.ndarray) -> bool:
        # A masked choice has a huge or infinite reading, which must not set the scale.
        scale = np.abs(self.readings, where=np.abs(self.readings) < 1e6, out=np.zeros_like(self.readings)).max(
            initial=1
        )
        return readings.shape == self.readings.shape and np.allclose(
            readings, self.readings, self.tolerance, self.tolerance * scale, equal_nan=True
        )
