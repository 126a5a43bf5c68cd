"""The evaluations of a job: at its end, and every `eval.every` steps."""

import functools
import logging
from pathlib import Path

from ..envs.errors import GymwireError
from ..workers.pool import Meanwhile
from ..workers.worker import Worker
from .background import BackgroundHook
from .config.settings import Settings
from .learners.learner import Learner
from .loop import Hook
from .runs.recorder import RunRecorder
from .runs.saved import archives
from .runs.saved.rebuilding import rebuild
from .scoring import Score, Scorer

log = logging.getLogger(__name__)


class Evaluations(Hook):
    """A job's evaluations. As a hook it stops training for each, and `in_background` gives one that does not."""

    def __init__(self, learner: Learner, scorer: Scorer, recorder: RunRecorder, settings: Settings) -> None:
        self._learner, self._scorer, self._recorder, self._settings = learner, scorer, recorder, settings
        self._not_before = 0

    def before_collecting(self) -> None:
        if self._is_due() and (score := self.evaluate(is_last=False)):
            self._learner.after_evaluation()
            _announce(self._learner.model.num_timesteps, score)

    def in_background(self) -> Hook:
        return BackgroundHook(self._is_due, self._evaluate_meanwhile, self._recorder.stopwatch, "evaluation")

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

    def _evaluate_meanwhile(self) -> Meanwhile[None]:
        with self._recorder.set_aside() as candidate:
            score = yield from self._scorer.score_meanwhile(self._learner.model)
            self._recorder.note_score(score, self._score_again, candidate)
        _announce(candidate.steps, score)
        steps = self._learner.model.num_timesteps
        if steps > candidate.steps and any(self._scorer.pool.call(Worker.has_lent_replicas)):
            # Or the lent replicas might never get to the end of a training episode.
            self._not_before = steps + (self._settings.eval.every or 0)

    def _is_due(self) -> bool:
        steps, settings = self._learner.model.num_timesteps, self._settings.eval
        every = settings.episodes and settings.every
        return (
            bool(every) and steps >= self._not_before and steps // every > self._recorder.scores.evaluated_at // every
        )

    def _score_again(self, file: Path, is_last: bool = False) -> Score | None:
        try:
            stored = rebuild(file, archives.read(file) | {"algo": self._settings.algo})
        except GymwireError as error:
            log.warning(f"{error}\nThis evaluation replaces it.")
            return None
        return self._scorer.score(stored.model, is_last)


def _announce(steps: int, score: Score) -> None:
    log.info(" ".join([f"Evaluation at {steps:,} steps: {score}.", *score.caveats()]))
