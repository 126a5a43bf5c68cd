"""Keeping a job's folder up to date: logs, checkpoints, the best policy, the summary and the mirror."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...envs.connections.base import UnaskedFrame
from ...envs.errors import GymwireError
from ...workers.acting.fragments import Episode
from ...workers.policies.probing import RecentObservations
from ...workers.policies.weight_source import Diverged
from ...workers.pool import Meanwhile, Pool
from ..config.settings import Settings, StoredConfig
from ..scoring import Score, step_limit
from ..stopwatch import Stopwatch
from .best import BestPolicy, ScoreAgain
from .folder import FORMAT, RunFolder, write_json
from .logs.fault_log import FaultLog
from .logs.run_logs import Logs, Mark
from .saved import archives
from .saved.card import write_card
from .saved.compatibility import check_spaces
from .score_history import ScoreHistory
from .storage.mirror import Mirror, StorageTaken

log = logging.getLogger(__name__)


class Candidate(NamedTuple):
    """A policy that is being evaluated while training goes on, and its step count."""

    file: Path
    steps: int


class RunRecorder:
    """The writer of all that a job keeps. `resumed` is the checkpoint to continue from."""

    def __init__(
        self, settings: Settings, stored: StoredConfig, folder: RunFolder, mirror: Mirror | None, resumed: Path | None
    ) -> None:
        self._settings, self._stored, self.folder = settings, stored, folder
        self._mirror, self._resumed = mirror, resumed
        self._state = archives.read(resumed, archives.STATE) if resumed else {}
        self.stopwatch = Stopwatch(self._state.get("seconds", {}))
        env_pays = bool(resumed) and folder.about().get("env_pays", False)
        self.scores = ScoreHistory(self._state, env_pays, self._restate_scores)
        terms = settings.eval.model_dump(include={"episodes", "seed"}) | {"max_steps": step_limit(settings)}
        self._best = BestPolicy(folder.best, terms | {"kwargs": stored.kwargs}, self.scores.unit)
        self._was_refused_storage = False
        self._closing = contextlib.ExitStack()

    def attach(self, model: Any, pool: Pool, faults: FaultLog, recent: RecentObservations) -> None:
        """The job is ready to train. Nothing in the folder has changed before this."""
        self._model, self._pool, self._faults, self._recent = model, pool, faults, recent
        if self._resumed:
            card = archives.read(self._resumed)
            check_spaces(card, pool)
            faults.has_stateful_mask |= card.get("has_stateful_mask", False)
            for remark in archives.restore(self._resumed, model, may_differ=bool(self._settings.callbacks)):
                log.warning(remark)
        self._card = write_card(self._settings, self._stored, pool)
        self._confirmed_at, self._has_wrappers = model.num_timesteps, pool.has_wrappers()
        self._open_logs(model.num_timesteps, self._state)
        self._closing.callback(lambda: self.logs.close())
        self._closing.callback(setattr, faults, "on_fault", faults.on_fault)
        model.set_logger(self.logs.logger)
        for key, (value, excluded) in self._state.get("learner", {}).get("unlogged", {}).items():
            model.logger.record(key, value, tuple(excluded))
        self.scores.unit.settle()
        faults.on_fault = lambda fault: self.logs.fault(model.num_timesteps, fault)
        vars(faults.punctuality).update(self._state.get("punctuality", {}))
        faults.by_kind.update(self._state.get("faults", {}))
        faults.by_place.update(self._state.get("faults_by_replica", {}))
        (self.folder.path / "summary.json").unlink(missing_ok=True)
        for fault in faults.early:
            faults.on_fault(fault)
        self.folder.describe(self._stored.text)

    def stored_agents(self) -> int | None:
        """The agents of a crowd that a resumed run's buffers are sized for."""
        return archives.read(self._resumed).get("agents") if self._resumed else None

    def close(self) -> None:
        self._closing.close()

    def log_episode(self, step: int, episode: Episode) -> None:
        self.logs.episode(step, episode.replica, self.scores.unit.score(episode.outcome), episode.outcome)

    def confirm_pairing(self) -> None:
        if self._confirmed_at != self._model.num_timesteps:
            self._pool.confirm_pairing()
            self._confirmed_at = self._model.num_timesteps

    def end_logs(self) -> None:
        self.logs.end(self._model)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[Candidate]:
        """The policy as it is now, for a score that will come later."""
        with tempfile.TemporaryDirectory() as scratch:
            candidate = Candidate(Path(scratch, "policy.zip"), self._model.num_timesteps)
            self._save(candidate.file, self._card)
            yield candidate

    def note_score(self, score: Score, score_again: ScoreAgain, candidate: Candidate | None = None) -> None:
        """Of the candidate, or else of the model as it is."""

        def save(entries: dict[str, Any]) -> None:
            if candidate:
                archives.amend_card(candidate.file, entries, self.folder.best)
            else:
                self._save(self.folder.best, self._card | entries)

        now = self._model.num_timesteps
        scored_at = candidate.steps if candidate else now
        self.scores.add(scored_at, score)
        if score.mean is None or score.length is None:
            return
        figures = {"eval/mean_reward": score.mean, "eval/mean_ep_length": score.length}
        figures |= {} if score.wrapped_mean is None else {"eval/mean_wrapped_reward": score.wrapped_mean}
        if self._settings.pace == "free":
            self.logs.record_late(now, scored_at, figures)
        else:
            self.logs.record_now(now, figures)
        self._best.offer(score, save, score_again)
        self.folder.amend(env_pays=self.scores.unit.env_pays)

    def rescue(self, paths: dict[str, str], cause: BaseException) -> None:
        """Save what can be saved of a job that is ending early, without hiding why it ends."""
        try:
            if self._was_in_step(cause):
                self.checkpoint()
                self.finish(None, paths, finished=False)
            else:
                self._fall_back_to_checkpoint(paths)
            self.upload()
        except Diverged:
            pass
        except (GymwireError, OSError) as error:
            log.warning(str(error))
        if checkpoints := self.folder.checkpoints():
            log.warning(f"Checkpoint at {int(checkpoints[-1].stem):,} steps. Continue with resume={self.folder.shown}")

    def finish(self, score: Score | None, paths: dict[str, str], finished: bool = True) -> dict[str, Any]:
        from .logs.plot import plot_rewards

        steps, total_s = self._model.num_timesteps, self.stopwatch.so_far()["total"]
        summary = {
            "format": FORMAT,
            "finished": finished,
            "steps": steps,
            "steps_per_second": steps / total_s if total_s else 0.0,
            **(score.summary() if score else {"eval_mean_reward": None}),
            "scores_are": "the wrappers' reward" if self.scores.unit.is_wrappers() else "the env's reward",
            "best_mean_reward": self._best.score(),
            **self._fault_counts(),
            **({"real_time": figures} if (figures := self._faults.punctuality.figures()) else {}),
            "seconds": self.stopwatch.summary(),
            **paths,
        }
        write_json(self.folder.path / "summary.json", summary)
        self.logs.flush()
        plot_rewards(self.folder.path, self._settings.env.id, self.scores.evaluations)
        return summary

    def upload(self) -> None:
        if self._mirror:
            self._mirror.upload(self.folder.path)

    def checkpoint(self) -> None:
        """Call `confirm_pairing` first."""
        with self.stopwatch.timing("checkpoints"):
            self._write_checkpoint(self.folder.checkpoint(self._model.num_timesteps), self.folder.last)
            self._finish_checkpoint()

    def checkpoint_meanwhile(self) -> Meanwhile[None]:
        """It is written at once, but under hidden names until the connections have been seen to be in step."""
        files = self.folder.checkpoint(self._model.num_timesteps), self.folder.last
        hidden = [file.with_name(f".unconfirmed-{file.name}.partial") for file in files]
        try:
            self._write_checkpoint(*hidden)
            yield from self._pool.confirm_pairing_meanwhile()
            for source, file in zip(hidden, files, strict=True):
                source.replace(file)
        finally:
            for source in hidden:
                source.unlink(missing_ok=True)
        self._finish_checkpoint()

    def _write_checkpoint(self, checkpoint: Path, policy: Path) -> None:
        if not all(parameter.isfinite().all() for parameter in self._model.policy.parameters()):
            raise Diverged
        state = {"seconds": self.stopwatch.so_far(), **self.scores.state(), **self._fault_counts()}
        state |= {"punctuality": vars(self._faults.punctuality)} if self._settings.env.period_s else {}
        try:
            self.folder.amend(env_pays=self.scores.unit.env_pays)
            self._save(checkpoint, self._card, state | {"logs": self.logs.mark()})
            self._save(policy, self._card)
        except OSError as error:
            raise GymwireError(
                f"Cannot write a checkpoint to {self.folder.shown}: {error}. The earlier ones are intact."
            ) from None

    def _finish_checkpoint(self) -> None:
        for old in self.folder.checkpoints()[: -self._settings.checkpoint.keep]:
            old.unlink()
        self._try_uploading()

    def _save(self, file: Path, card: dict[str, Any], job_state: dict[str, Any] | None = None) -> None:
        card = card | {"has_stateful_mask": self._faults.has_stateful_mask}
        archives.save(file, self._model, card, self._recent.rows(), job_state)

    def _try_uploading(self) -> None:
        try:
            if not self._was_refused_storage:
                self.upload()
        except StorageTaken as error:
            self._was_refused_storage = True
            log.warning(f"{error}\nTraining goes on.")
        except GymwireError as error:
            log.warning(f"{error}\nTraining goes on, and the next checkpoint tries again.")

    def _was_in_step(self, cause: BaseException) -> bool:
        if self._confirmed_at == self._model.num_timesteps:
            return True
        if isinstance(cause, UnaskedFrame):
            return False
        try:
            self._pool.confirm_pairing_after_failure()
        except UnaskedFrame as error:
            log.warning(f"Also: {error}")
            return False
        return True

    def _fall_back_to_checkpoint(self, paths: dict[str, str]) -> None:
        """Nobody can tell where the replies began to be shifted, so all since the newest checkpoint is dropped."""
        newest = self.folder.checkpoints()[-1]
        self.logs.close()
        self._model.num_timesteps = int(newest.stem)
        self._open_logs(int(newest.stem), archives.read(newest, archives.STATE))
        self.finish(None, paths, finished=False)
        log.warning("What came after the newest checkpoint may hold wrong transitions, and is not kept.")

    def _open_logs(self, steps: int, state: dict[str, Any]) -> None:
        """Cut back to a checkpoint's step count and job state."""
        mark = Mark(steps, sum(state.get("faults", {}).values()), state.get("logs", {}))
        self.logs = Logs(
            self.folder.path, self._pool.shards, mark, self._model, self._has_wrappers, self._pool.is_crowd
        )

    def _restate_scores(self, own: float | None) -> None:
        self.folder.amend(env_pays=True)
        self.logs.restate_scores(own)
        if episodes := self._model.ep_info_buffer:
            for entry in episodes:
                entry["r"] = 0.0
            if own is None:
                episodes.clear()

    def _fault_counts(self) -> dict[str, Any]:
        return {"faults": dict(self._faults.by_kind), "faults_by_replica": dict(self._faults.by_place.most_common())}
