"""One training job, from started workers to a saved and scored policy."""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from stable_baselines3.common.callbacks import BaseCallback

from ..envs.errors import GymwireError
from ..workers.libraries import is_stock
from ..workers.policies.probing import RecentObservations
from ..workers.pool import Pool
from ..workers.randomness import seeded_globally
from ..workers.vec_env import PoolVecEnv
from ..workers.worker import Worker
from ..workers.worlds.stack import NO_MASK
from .cluster.worlds import evaluation_borrows
from .config.algorithm import Algorithm
from .config.settings import Settings
from .config.spaces_only import SpacesOnlyEnv
from .evaluations import Evaluations
from .hooks import BackgroundCheckpoints, Checkpoints, HealthChecks, PunctualityLog
from .learners.announcer import Announcer
from .learners.build import build_model
from .learners.fragment_learner import FragmentLearner
from .learners.learner import Learner
from .learners.lock_step_learner import LockStepLearner, refuse_lock_step, why_lock_step
from .learners.threads import threads_for
from .loop import Hook, Hooks, train
from .runs.logs.fault_log import FaultLog
from .runs.recorder import RunRecorder
from .scoring import Score, Scorer
from .signals import Stopped, StopSignals
from .sources.even_source import EvenSource
from .sources.free_source import FreeSource
from .sources.mixed_source import QuotaSource

log = logging.getLogger(__name__)


class JobResult(NamedTuple):
    """What summary.json holds, and the final evaluation if there was one."""

    summary: dict[str, Any]
    score: Score | None


@dataclass
class Job:
    """A training job and its collaborators."""

    settings: Settings
    algorithm: Algorithm
    callbacks: list[BaseCallback]
    pool: Pool
    recorder: RunRecorder
    faults: FaultLog
    signals: StopSignals

    def run(self, more_hooks: Callable[[Learner], list[Hook]] = lambda _: []) -> JobResult:
        """Whatever ends the job early, a checkpoint is written first."""
        settings, pool, recorder = self.settings, self.pool, self.recorder
        # SB3 seeds the process's generators, and they are put back afterwards.
        with seeded_globally(settings.seed):
            self.algorithm.check_fit(SpacesOnlyEnv(pool.observation_space, pool.action_space))
            borrows = self._prepare_evaluation()
            model = self._build_and_begin()
            recent = RecentObservations(pool.observe())
            self._check_masks()
            recorder.attach(model, pool, self.faults, recent)

            learner = self._learner(model, recent)
            scorer = Scorer(pool, settings, recorder.scores.unit, recent, borrows)
            evaluations, is_free = Evaluations(learner, scorer, recorder, settings), settings.pace == "free"
            hooks = [
                HealthChecks(model, self.faults, self.signals),
                PunctualityLog(model, self.faults),
                evaluations.in_background() if is_free else evaluations,
                (BackgroundCheckpoints if is_free else Checkpoints)(recorder, settings.checkpoint.every_s),
                *more_hooks(learner),
            ]
            try:
                with threads_for(model, beside_workers=is_free), _gc_frozen():
                    train(learner, settings.steps, Hooks(hooks), recorder.stopwatch)
                    score = self._end(evaluations)
            except (Exception, Stopped) as error:
                recorder.rescue(learner.paths(), error)
                raise
        return JobResult(recorder.finish(score, learner.paths()), score)

    def _build_and_begin(self) -> Any:
        """The model comes first, so that nothing connects in vain, unless a crowd's first frame has to size it."""
        settings, pool = self.settings, self.pool
        if settings.pace == "even" and settings.env.has_one_door() and pool.replicas > 1:
            log.info(f"With pace=even, each of the {pool.replicas} replicas (env.replicas) waits for a client.")
        if pool.is_crowd:
            pool.begin(replacements_too=False)
            pool.agents = self.recorder.stored_agents() or pool.ask_one(Worker.count_agents)
        env = PoolVecEnv(pool, self.recorder.scores.unit)
        model = build_model(self.algorithm, env, settings.normalize, settings.seed, settings.device)
        if not pool.is_crowd:
            pool.begin(replacements_too=settings.pace == "even")
        return model

    def _end(self, evaluations: Evaluations) -> Score | None:
        """A real-time world gets actions until the last evaluation is over, and is let go at once then."""
        if not self.settings.env.period_s:
            self.pool.call(Worker.end_streams, setup=True)
        score = evaluations.evaluate(is_last=True)
        if self.settings.env.period_s:
            self.pool.call(Worker.let_go, setup=True)
        return score

    def _prepare_evaluation(self) -> bool:
        """Whether it will borrow the training envs."""
        settings = self.settings
        borrows = bool(settings.eval.episodes) and evaluation_borrows(self.pool, settings, bool(settings.eval.every))
        if borrows:
            self.pool.call(Worker.prepare_lending, setup=True)
        return borrows

    def _check_masks(self) -> None:
        has_masks = self.pool.has_masks()
        if self.algorithm.honours_masks and not has_masks:
            raise GymwireError(NO_MASK)
        if has_masks and not self.algorithm.honours_masks:
            # Where `env.id` names a function, only the env itself shows that it is typed.
            self.algorithm.check_legal_actions(self.pool.ask_one(Worker.env_with_legal_actions))
            log.warning(f"{self.algorithm.name} ignores the env's action mask. With algo=maskable_ppo, it holds.")

    def _learner(self, model: Any, recent: RecentObservations) -> Learner:
        recorder, is_free = self.recorder, self.settings.pace == "free"
        if reason := why_lock_step(model, recent):
            refuse_lock_step(reason, self.settings, self.pool.is_crowd)
            return LockStepLearner(model, self.callbacks, reason, recent, recorder.log_episode)
        is_observed = bool(self.callbacks) or not is_stock(type(model))
        source_class = FreeSource if is_free else QuotaSource if self.pool.is_crowd else EvenSource
        source = source_class(model, self.pool, recent, recorder.stopwatch, is_observed)
        announcer = Announcer(model, recorder.scores.unit, recorder.log_episode)
        return FragmentLearner(model, self.callbacks, source, announcer, self.settings.traced)


@contextlib.contextmanager
def _gc_frozen() -> Iterator[None]:
    """A full collection would walk all of torch's objects again and again."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
