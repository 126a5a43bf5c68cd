"""The evaluations of a job: at its end, and every `eval.every` steps."""

import functools
import logging
import time
from collections.abc import Generator
from pathlib import Path

from ..envs.errors import GymwireError
from .config.settings import Settings
from .learners.learner import Learner
from .loop import Hook
from .runs.recorder import RunRecorder
from .runs.saved import archives
from .runs.saved.rebuilding import rebuild
from .scoring import Score, Scorer

# How often the workers are asked whether an evaluation has ended.
ASK_EVERY_S = 0.1

log = logging.getLogger(__name__)


class Evaluations(Hook):
    """Evaluations that training stops for."""

    def __init__(self, learner: Learner, scorer: Scorer, recorder: RunRecorder, settings: Settings) -> None:
        self._learner, self._scorer, self._recorder, self._settings = learner, scorer, recorder, settings

    def before_collecting(self) -> None:
        if self._is_due() and (score := self.evaluate(is_last=False)):
            self._learner.after_evaluation()
            _announce(self._learner.model.num_timesteps, score)

    def evaluate(self, is_last: bool) -> Score | None:
        """None if the settings ask for no evaluation."""
        if not self._settings.eval.episodes:
            return None
        with self._recorder.stopwatch.timing("evaluation"):
            # The weights that may become the best have learned from all that came before.
            self._recorder.confirm_pairing()
            score = self._scorer.score(self._learner.model, is_last)
            self._recorder.note_score(score, functools.partial(self._score_again, is_last=is_last))
        return score

    def _is_due(self) -> bool:
        steps, settings = self._learner.model.num_timesteps, self._settings.eval
        every = settings.episodes and settings.every
        return bool(every) and steps // every > self._recorder.scores.evaluated_at // every

    def _score_again(self, file: Path, is_last: bool = False) -> Score | None:
        try:
            stored = rebuild(file, archives.read(file) | {"algo": self._settings.algo})
        except GymwireError as error:
            log.warning(f"{error}\nThis evaluation replaces it.")
            return None
        return self._scorer.score(stored.model, is_last)


class BackgroundEvaluations(Evaluations):
    """Periodic evaluations that training goes on beside, one at a time. One that falls due meanwhile starts late."""

    _running: Generator[bool] | None = None
    _asked_at = 0.0

    def before_collecting(self) -> None:
        if not self._running and self._is_due():
            self._running, self._asked_at = self._evaluate_meanwhile(), 0.0
        if self._running and time.monotonic() >= self._asked_at + ASK_EVERY_S:
            self._ask()

    def after_training(self) -> None:
        while self._running:
            self._ask()
            time.sleep(ASK_EVERY_S if self._running else 0)

    def close(self) -> None:
        if self._running:
            self._running.close()

    def _ask(self) -> None:
        assert self._running
        with self._recorder.stopwatch.timing("evaluation"):
            if not next(self._running, False):
                self._running = None
        self._asked_at = time.monotonic()

    def _evaluate_meanwhile(self) -> Generator[bool]:
        """Yields True while the workers are still at it."""
        self._recorder.confirm_pairing()
        with self._recorder.set_aside() as candidate:
            score = yield from self._scorer.score_meanwhile(self._learner.model)
            self._recorder.note_score(score, self._score_again, candidate)
        _announce(candidate.steps, score)


def _announce(steps: int, score: Score) -> None:
    log.info(" ".join([f"Evaluation at {steps:,} steps: {score}.", *score.caveats()]))
