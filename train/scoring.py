"""Evaluating a policy on the workers, and summing the episodes up."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..workers.pool import Pool
from ..workers.trials import MAX_TRIES, Trial
from .config.settings import Settings


@dataclass
class Score:
    trials: Sequence[Trial]

    def __post_init__(self) -> None:
        self.rewards = [trial.reward for trial in self.trials if trial.reward is not None]
        self.unfinished = [trial.seed for trial in self.trials if trial.reward is None]
        self.endless = [trial for trial in self.trials if trial.endless]
        count = len(self.rewards)
        self.mean = statistics.fmean(self.rewards) if count else None
        self.length = (
            statistics.fmean(trial.length for trial in self.trials if trial.reward is not None) if count else None
        )
        self.deviation = statistics.stdev(self.rewards) if count > 1 else None
        self.margin = None if self.deviation is None else student_t95(count - 1) * self.deviation / math.sqrt(count)

    def __str__(self) -> str:
        if self.mean is None:
            return "no episode finished"
        margin = "" if self.margin is None else f" ± {self.margin:,.2f} (95% confidence)"
        return f"{self.mean:,.2f}{margin} over {len(self.rewards)} episode{'s' * (len(self.rewards) > 1)}"

    def caveats(self) -> list[str]:
        notes = []
        if self.unfinished:
            notes.append(f"Faults cut all {MAX_TRIES} tries on the seeds {self.unfinished}. The score leaves them out.")
        if self.endless:
            notes.append(
                f"{len(self.endless)} episodes had not ended after {self.endless[0].length:,} steps and were scored "
                "there. Set env.max_episode_steps to give the env a time limit."
            )
        return notes

    def summary(self) -> dict[str, Any]:
        interval = (
            None if self.mean is None or self.margin is None else [self.mean - self.margin, self.mean + self.margin]
        )
        return {
            "eval_mean_reward": self.mean,
            "eval_std_reward": self.deviation,
            "eval_ci95": interval,
            "eval_mean_length": self.length,
            "eval_episodes": len(self.rewards),
            "eval_rewards": self.rewards,
            "eval_unfinished_seeds": self.unfinished,
            "eval_endless_episodes": len(self.endless),
        }


def student_t95(freedom: int) -> float:
    """The two-sided 95% quantile of Student's t, by integrating its density in the angle form."""
    angles = np.linspace(0, np.pi / 2, 200_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))


def step_limit(settings: Settings) -> int:
    """An env's own time limit is never undercut."""
    return max(settings.env.time_limit() or 0, settings.eval.max_steps)


def score(pool: Pool, weights: list[np.ndarray], settings: Settings, borrow: bool) -> Score:
    return Score(pool.evaluate(weights, settings.eval.seeds(), step_limit(settings), borrow))
