"""How well a run keeps time with its real-time worlds."""

from collections.abc import Iterable
from dataclasses import dataclass

from ....envs.adapters.real_time import Beat


@dataclass
class Punctuality:
    """The sums of a run's beats."""

    actions: int = 0
    missed: int = 0
    total_age_s: float = 0
    max_age_s: float = 0

    def add(self, beats: Iterable[Beat]) -> None:
        for missed, age_s in beats:
            self.missed += missed
            if age_s is not None:
                self.actions += 1
                self.total_age_s += age_s
                self.max_age_s = max(self.max_age_s, age_s)

    def figures(self) -> dict[str, float]:
        """Empty until there has been an action."""
        if not self.actions:
            return {}
        return {
            "periods": self.actions + self.missed,
            "missed_periods": self.missed,
            "frame_age_mean_ms": 1000 * self.total_age_s / self.actions,
            "frame_age_max_ms": 1000 * self.max_age_s,
        }
