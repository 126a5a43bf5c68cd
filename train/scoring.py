"""Evaluating a policy on the workers, and summing the episodes up."""

import copy
import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..workers.acting.actor import Weights
from ..workers.acting.eval_episodes import MAX_TRIES, EvalEpisode
from ..workers.acting.evaluator import EvalTerms
from ..workers.policies.probing import ActingStyle, RecentObservations
from ..workers.policies.weight_source import WeightSource
from ..workers.pool import Meanwhile, Pool
from ..workers.worker import Worker
from ..workers.worlds.scores import ScoreUnit
from .config.settings import Settings

CROWD_SEED_STRIDE = 2000


class Score:
    """An evaluation's episodes, in the unit that is the run's once they are counted."""

    def __init__(self, episodes: Sequence[EvalEpisode], unit: ScoreUnit) -> None:
        outcomes = [episode.outcome for episode in episodes if episode.outcome]
        for outcome in outcomes:
            unit.note(outcome)
        self.is_wrappers = unit.is_wrappers()
        self.rewards = [unit.score(outcome) for outcome in outcomes]
        self.unfinished = [episode.seed for episode in episodes if not episode.outcome]
        self.endless = [episode.outcome for episode in episodes if episode.outcome and episode.endless]
        count = len(outcomes)
        self.mean = statistics.fmean(self.rewards) if count else None
        self.length = statistics.fmean(outcome.length for outcome in outcomes) if count else None
        # None unless the wrappers change the totals.
        self.wrapped_mean = (
            statistics.fmean(outcome.wrapped_reward for outcome in outcomes) if count and unit.differs else None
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
        if self.is_wrappers:
            notes.append("The env itself has paid nothing, so this is the wrappers' reward.")
        elif self.wrapped_mean is not None:
            notes.append(f"That is the env's own reward. The wrappers turn it into {self.wrapped_mean:,.2f}.")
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
            **({} if self.wrapped_mean is None else {"eval_mean_wrapped_reward": self.wrapped_mean}),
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


@dataclass
class Scorer:
    """The evaluator of policies on a pool, with the run's seeds. `borrows` says whether it uses the training envs."""

    pool: Pool
    settings: Settings
    unit: ScoreUnit
    recent: RecentObservations
    borrows: bool

    def score(self, model: Any, is_last: bool) -> Score:
        """`is_last` if no training follows."""
        weights, episodes = self._deploy(model), list[EvalEpisode]()
        while seeds := self._next_seeds(episodes):
            episodes += self.pool.evaluate(weights, seeds, self._terms(is_last))
        return self._score(episodes)

    def score_meanwhile(self, model: Any) -> Meanwhile[Score]:
        """Of the model as it is at the first `next`. The connections are confirmed to be in step first."""
        # The learner goes on changing the arrays.
        weights, episodes = copy.deepcopy(self._deploy(model)), list[EvalEpisode]()
        while seeds := self._next_seeds(episodes):
            episodes += yield from self.pool.evaluate_meanwhile(weights, seeds, self._terms(is_last=False))
        return self._score(episodes)

    def film(self, model: Any) -> bytes | None:
        """An MP4 of the first seed's episode, or None if the env does not render."""
        arguments = self._deploy(model), step_limit(self.settings)
        return self.pool.call(Worker.film, *arguments, own={0: (self.settings.eval.seed,)}, setup=True)[0]

    def _terms(self, is_last: bool) -> EvalTerms:
        agents = self.settings.eval.episodes * self.pool.is_crowd
        return EvalTerms(step_limit(self.settings), self.borrows, is_last, self.settings.pace == "free", agents)

    def _next_seeds(self, episodes: Sequence[EvalEpisode]) -> range:
        """Empty once there are enough episodes. How many a crowd plays on a seed is only known afterwards."""
        settings, played = self.settings.eval, len({episode.seed for episode in episodes})
        per_seed = len(episodes) / played if played else self.pool.agents
        # A world's agents are often seeded with the numbers that follow its own.
        stride = CROWD_SEED_STRIDE if self.pool.is_crowd else 1
        count = math.ceil((settings.episodes - len(episodes)) / per_seed)
        return range(settings.seed + played * stride, settings.seed + (played + count) * stride, stride)

    def _score(self, episodes: Sequence[EvalEpisode]) -> Score:
        """Of the first seeds that have enough between them. Part of a crowd, such as one team, would not be fair."""
        last_seed = episodes[self.settings.eval.episodes - 1].seed
        return Score([episode for episode in episodes if episode.seed <= last_seed], self.unit)

    def _deploy(self, model: Any) -> Weights:
        """To actors that take one observation at a time, so that no score depends on how the replicas are grouped."""
        return WeightSource(
            model, ActingStyle(), self.recent, functools.partial(self.pool.deploy, "evaluation")
        ).weights()
