"""What every job does between its updates."""

import logging
import math
import time
from pathlib import Path
from typing import Any

from ..envs.errors import GymwireError
from ..workers.policies.weight_source import Diverged
from .config.settings import Settings
from .learners.learner import Learner
from .loop import Hook
from .runs.logs.fault_log import FaultLog
from .runs.recorder import RunRecorder
from .runs.saved import archives
from .runs.saved.rebuilding import rebuild
from .scoring import Score, Scorer
from .signals import StopSignals

FRAMES_WITHOUT_REWARD = 1000
# However large a checkpoint grows, writing them takes no more than this share of the time.
MAX_CHECKPOINT_SHARE = 0.1
# The same for the silence that shows, before each, that the connections are in step.
MAX_SILENCE_SHARE = 0.02

log = logging.getLogger(__name__)


class HealthChecks(Hook):
    """The checks that end a job which has been told to stop, has nothing to learn from, or has diverged."""

    def __init__(self, model: Any, faults: FaultLog, signals: StopSignals) -> None:
        self._model, self._faults, self._signals = model, faults, signals
        self._first_step = model.num_timesteps

    def before_collecting(self) -> None:
        self._signals.check()

    def after_updating(self) -> None:
        if not self._faults.has_reward and self._model.num_timesteps - self._first_step >= FRAMES_WITHOUT_REWARD:
            raise GymwireError(
                f'None of the first {FRAMES_WITHOUT_REWARD:,} frames had a "reward", so nothing can be learned. '
                "Send one in each frame, even if it is 0, or define reward(self, observe, action) on the Env."
            )
        for key, value in self._model.logger.name_to_value.items():
            if key.endswith("loss") and key.startswith("train/") and not math.isfinite(value):
                raise Diverged


class Checkpoints(Hook):
    """A checkpoint at the start, one every `every_s`, and one at the end."""

    def __init__(self, recorder: RunRecorder, every_s: float) -> None:
        self._recorder, self._every_s, self._due_at = recorder, every_s, 0.0

    def before_training(self) -> None:
        self._write()

    def before_collecting(self) -> None:
        if time.monotonic() >= self._due_at:
            self._write()

    def after_training(self) -> None:
        self._recorder.end_logs()
        self._write()

    def _write(self) -> None:
        started = time.monotonic()
        with self._recorder.stopwatch.timing("checkpoints"):
            self._recorder.confirm_pairing()
        silence_s = time.monotonic() - started
        self._recorder.checkpoint()
        now = time.monotonic()
        pause_s = max((now - started - silence_s) / MAX_CHECKPOINT_SHARE, silence_s / MAX_SILENCE_SHARE)
        self._due_at = now + max(self._every_s, pause_s)


class Evaluations(Hook):
    """An evaluation every `eval.every` steps."""

    def __init__(self, learner: Learner, scorer: Scorer, recorder: RunRecorder, settings: Settings) -> None:
        self._learner, self._scorer, self._recorder, self._settings = learner, scorer, recorder, settings

    def before_collecting(self) -> None:
        steps, every = self._learner.model.num_timesteps, self._settings.eval.every
        if every and steps // every > self._recorder.scores.evaluated_at // every:
            score = self.evaluate(is_last=False)
            if score:
                self._learner.after_evaluation()
                log.info(" ".join([f"Evaluation at {steps:,} steps: {score}.", *score.caveats()]))

    def evaluate(self, is_last: bool) -> Score | None:
        """None if the settings ask for no evaluation."""

        def score_again(file: Path) -> Score | None:
            try:
                stored = rebuild(file, archives.read(file) | {"algo": self._settings.algo})
            except GymwireError as error:
                log.warning(f"{error}\nThis evaluation replaces it.")
                return None
            return self._scorer.score(stored.model, is_last)

        if not self._settings.eval.episodes:
            return None
        with self._recorder.stopwatch.timing("evaluation"):
            # The weights that may become the best have learned from all that came before.
            self._recorder.confirm_pairing()
            score = self._scorer.score(self._learner.model, is_last)
            self._recorder.note_score(score, score_again)
        return score
