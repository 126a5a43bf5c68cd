"""Telling from a run's first seconds whether another pace, or more replicas, would be much faster."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...workers.acting.scheduler import TimeSpent

# A gain below this is not worth a line.
WORTHWHILE = 1.4
MORE_REPLICAS = 4


@dataclass
class PaceRecord:
    """The sums of what a source has fetched."""

    steps: int = 0
    # How long the learner has waited for steps, and how long the average worker has computed.
    waited_s: float = 0
    workers_busy_s: float = 0
    # With `pace=even`, how long each replica has taken.
    replica_seconds: list[float] = field(default_factory=list)

    def add(self, waited_s: float, times: TimeSpent, replica_seconds: Sequence[float] = ()) -> None:
        self.waited_s += waited_s
        self.workers_busy_s += times.envs + times.inference
        before = self.replica_seconds or [0.0] * len(replica_seconds)
        self.replica_seconds = [sum(pair) for pair in zip(before, replica_seconds, strict=True)]


def advise(record: PaceRecord, elapsed_s: float, replicas: int, workers: int, cores: float) -> list[str]:
    """`cores` are those that the learner and the workers have between them."""
    learner_s, busy_s, steps = elapsed_s - record.waited_s, record.workers_busy_s, record.steps
    # Less than this the same steps cannot take, however well all is overlapped.
    least_s, lines = max(learner_s, busy_s, (learner_s + workers * busy_s) / cores), []
    if record.replica_seconds:
        speeds = steps / replicas / np.array(record.replica_seconds)
        free_s = max(steps / speeds.sum(), least_s)
        if elapsed_s / free_s >= WORTHWHILE:
            idle = 1 - (np.mean(record.replica_seconds) + learner_s) / elapsed_s
            lines.append(
                f"The replicas wait {idle:.0%} of the time for the slowest one, and {learner_s / elapsed_s:.0%} for "
                f"the learner. Replica {speeds.argmin()} makes {speeds.min():,.0f} steps/s, and the median one "
                f"{np.median(speeds):,.0f}. With pace=free, expect up to {_rounded(steps / free_s)} steps/s."
            )
        more_s = max(max(record.waited_s / MORE_REPLICAS, busy_s) + learner_s, least_s)
    else:
        more_s = max(elapsed_s / MORE_REPLICAS, least_s)
    if elapsed_s / more_s >= WORTHWHILE**2:
        lines.append(
            f"Most of the time goes to waiting for replies. If the outside can serve them, expect up to "
            f"{_rounded(steps / more_s)} steps/s with env.replicas={MORE_REPLICAS * replicas}."
        )
    return lines


def _rounded(speed: float) -> str:
    return f"{float(f'{speed:.2g}'):,.0f}"
