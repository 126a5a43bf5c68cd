"""Keeps a job's folder up to date: logs, checkpoints, the best policy, the summary and the mirror."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...envs.connections.base import UnaskedFrame
from ...envs.errors import GymwireError
from ...workers.acting.collector import Episode
from ...workers.policies.steps import Diverged
from ...workers.policies.weight_source import RecentObservations
from ...workers.pool import Pool
from ...workers.worlds.scores import ScoreUnit
from ..cli.display import say
from ..config.job_config import JobConfig
from ..scoring import Score, step_limit
from .best import BestPolicy, ScoreAgain
from .folder import FORMAT, RunFolder, write_json
from .logs.fault_log import FaultLog
from .logs.run_logs import Logs, Mark
from .saved import archives
from .saved.card import write_card
from .saved.compatibility import check_spaces
from .storage.mirror import Mirror, StorageTaken

# However large a checkpoint grows, writing them takes no more than this share of the time.
MAX_CHECKPOINT_SHARE = 0.1
# The same for the silence that shows, before each, that the connections are in step.
MAX_SILENCE_SHARE = 0.02
_PARTS = ("waiting", "envs", "inference", "updates", "evaluation", "checkpoints")


class RunRecorder:
    """Writes all that a job keeps. `resumed` is the checkpoint to continue from."""

    def __init__(self, config: JobConfig, folder: RunFolder, mirror: Mirror | None, resumed: Path | None) -> None:
        self._config, self.settings, self.folder = config, config.settings, folder
        self._mirror, self._resumed = mirror, resumed
        self._state = archives.read(resumed, archives.STATE) if resumed else {}
        self.seconds: dict[str, float] = dict.fromkeys(("total", *_PARTS), 0.0) | self._state.get("seconds", {})
        self.evaluations: list[list[float]] = self._state.get("evaluations", [])
        self.evaluated_at: int = self._state.get("evaluated_at", 0)
        # Format 1 measured outside the wrappers, so what the env itself paid is not known for its episodes.
        self._began_in_format_1: bool = self._state.get(
            "began_in_format_1", bool(resumed) and "unit" not in self._state
        )
        self.unit = ScoreUnit(
            env_pays=bool(resumed) and folder.about().get("env_pays", False),
            **self._state.get("unit", {"has_wrapped_scores": self._began_in_format_1}),
            restate=self._restate_scores,
        )
        terms = self.settings.eval.model_dump(include={"episodes", "seed"}) | {"max_steps": step_limit(self.settings)}
        self._best = BestPolicy(folder.best, terms | {"kwargs": config.standalone("env.kwargs")}, self.unit)
        self._next_checkpoint = 0.0
        self._was_refused_storage = False
        self._running: dict[str, float] = {}
        self._closing = contextlib.ExitStack()

    def attach(self, model: Any, pool: Pool, watch: FaultLog, sample: RecentObservations) -> None:
        """The job is ready to train. Nothing in the folder has changed before this."""
        self._model, self._pool, self._watch, self._sample = model, pool, watch, sample
        if self._resumed:
            check_spaces(archives.read(self._resumed), pool)
            for remark in archives.restore(self._resumed, model, may_differ=bool(self.settings.callbacks)):
                say(remark, error=True)
        self._card = write_card(self._config, pool)
        self._confirmed_at, self._has_wrappers = model.num_timesteps, pool.has_wrappers()
        self._open_logs(model.num_timesteps, self._state)
        self._closing.callback(lambda: self.logs.close())
        self._closing.callback(setattr, watch, "on_fault", watch.on_fault)
        model.set_logger(self.logs.logger)
        for key, (value, excluded) in self._state.get("learner", {}).get("unlogged", {}).items():
            model.logger.record(key, value, tuple(excluded))
        self.unit.settle()
        watch.on_fault = lambda fault: self.logs.fault(model.num_timesteps, fault)
        watch.by_kind.update(self._state.get("faults", {}))
        watch.by_place.update(self._state.get("faults_by_replica", {}))
        (self.folder.path / "summary.json").unlink(missing_ok=True)
        for fault in watch.early:
            watch.on_fault(fault)
        self.folder.describe(self._config.stored())

    def close(self) -> None:
        self._closing.close()

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Only what happens within `timing("total")` counts, so that the parts add up."""
        if part != "total" and "total" not in self._running:
            yield
            return
        self._running[part] = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[part] += time.perf_counter() - self._running.pop(part)

    def checkpoint_is_due(self) -> bool:
        return time.monotonic() >= self._next_checkpoint

    def log_episode(self, step: int, episode: Episode) -> None:
        self.logs.episode(step, episode.replica, self.unit.score(episode.outcome), episode.outcome)

    def confirm_pairing(self) -> None:
        if self._confirmed_at != self._model.num_timesteps:
            self._pool.confirm_pairing()
            self._confirmed_at = self._model.num_timesteps

    def checkpoint(self) -> None:
        started = time.monotonic()
        with self.timing("checkpoints"):
            self.confirm_pairing()
        silence_s = time.monotonic() - started
        self._write_checkpoint()
        now = time.monotonic()
        pause_s = max((now - started - silence_s) / MAX_CHECKPOINT_SHARE, silence_s / MAX_SILENCE_SHARE)
        self._next_checkpoint = now + max(self.settings.checkpoint.every_s, pause_s)

    def note_score(self, score: Score, score_again: ScoreAgain) -> None:
        steps = self.evaluated_at = self._model.num_timesteps
        if score.mean is None or score.length is None:
            return
        self.evaluations = [*(entry for entry in self.evaluations if entry[0] != steps), [steps, score.mean]]
        figures = {"eval/mean_reward": score.mean, "eval/mean_ep_length": score.length}
        wrapped = {} if score.wrapped_mean is None else {"eval/mean_wrapped_reward": score.wrapped_mean}
        self.logs.record_now(steps, figures | wrapped)
        self._best.offer(score, lambda entries: self._save(self.folder.best, self._card | entries), score_again)
        self.folder.amend(env_pays=self.unit.env_pays)

    def rescue(self, path: dict[str, str], cause: BaseException) -> None:
        """Save what can be saved of a job that is ending early, without hiding why it ends."""
        try:
            if self._was_in_step(cause):
                self._write_checkpoint()
                self.finish(None, path, finished=False)
            else:
                self._fall_back_to_checkpoint(path)
            self.upload()
        except Diverged:
            pass
        except (GymwireError, OSError) as error:
            say(str(error), error=True)
        if checkpoints := self.folder.checkpoints():
            say(
                f"Checkpoint at {int(checkpoints[-1].stem):,} steps. Continue with resume={self.folder.shown}",
                error=True,
            )

    def finish(self, score: Score | None, path: dict[str, str], finished: bool = True) -> dict[str, Any]:
        from .logs.plot import plot_rewards

        steps, total_s = self._model.num_timesteps, self.seconds["total"]
        seconds = {part: round(self.seconds[part], 3) for part in _PARTS}
        summary = {
            "format": FORMAT,
            "finished": finished,
            "steps": steps,
            "steps_per_second": steps / total_s if total_s else 0.0,
            **(score.summary() if score else {"eval_mean_reward": None}),
            "scores_are": "the wrappers' reward" if self.unit.is_wrappers() else "the env's reward",
            "best_mean_reward": self._best.score(),
            **self._faults(),
            "seconds": {
                "total": round(total_s, 3),
                **seconds,
                "other": round(max(total_s - sum(seconds.values()), 0), 3),
            },
            **path,
        }
        write_json(self.folder.path / "summary.json", summary)
        self.logs.flush()
        plot_rewards(self.folder.path, self.settings.env.id, self.evaluations)
        return summary

    def upload(self) -> None:
        if self._mirror:
            self._mirror.upload(self.folder.path)

    def _write_checkpoint(self) -> None:
        model = self._model
        if not all(parameter.isfinite().all() for parameter in model.policy.parameters()):
            raise Diverged
        seconds = self.seconds | {
            part: self.seconds[part] + time.perf_counter() - at for part, at in self._running.items()
        }
        with self.timing("checkpoints"):
            state = {
                "seconds": seconds,
                "evaluations": self.evaluations,
                "evaluated_at": self.evaluated_at,
                "unit": {"differs": self.unit.differs, "has_wrapped_scores": self.unit.has_wrapped_scores},
                "began_in_format_1": self._began_in_format_1,
                **self._faults(),
            }
            try:
                self.folder.amend(env_pays=self.unit.env_pays)
                self._save(self.folder.checkpoint(model.num_timesteps), self._card, state | {"logs": self.logs.mark()})
                self._save(self.folder.last, self._card)
            except OSError as error:
                raise GymwireError(
                    f"Cannot write a checkpoint to {self.folder.shown}: {error}. The earlier ones are intact."
                ) from None
            for old in self.folder.checkpoints()[: -self.settings.checkpoint.keep]:
                old.unlink()
            self._try_uploading()

    def _save(self, file: Path, card: dict[str, Any], job_state: dict[str, Any] | None = None) -> None:
        archives.save(file, self._model, card, self._sample.rows(), job_state)

    def _try_uploading(self) -> None:
        try:
            if not self._was_refused_storage:
                self.upload()
        except StorageTaken as error:
            self._was_refused_storage = True
            say(f"{error}\nTraining goes on.", error=True)
        except GymwireError as error:
            say(f"{error}\nTraining goes on, and the next checkpoint tries again.", error=True)

    def _was_in_step(self, cause: BaseException) -> bool:
        if self._confirmed_at == self._model.num_timesteps:
            return True
        if isinstance(cause, UnaskedFrame):
            return False
        try:
            self._pool.confirm_pairing_after_failure()
        except UnaskedFrame as error:
            say(f"Also: {error}", error=True)
            return False
        return True

    def _fall_back_to_checkpoint(self, path: dict[str, str]) -> None:
        """Nobody can tell where the replies began to be shifted, so all since the newest checkpoint is dropped."""
        newest = self.folder.checkpoints()[-1]
        self.logs.close()
        self._model.num_timesteps = int(newest.stem)
        self._open_logs(int(newest.stem), archives.read(newest, archives.STATE))
        self.finish(None, path, finished=False)
        say("What came after the newest checkpoint may hold wrong transitions, and is not kept.", error=True)

    def _open_logs(self, steps: int, state: dict[str, Any]) -> None:
        """Cut back to a checkpoint's step count and job state."""
        mark = Mark(steps, sum(state.get("faults", {}).values()), state.get("logs", {}))
        self.logs = Logs(self.folder.path, self._pool.shards, mark, self._model, self._has_wrappers)

    def _restate_scores(self) -> None:
        """The scores so far were the wrappers'. The env's own were 0, or in format 1 are not known."""
        own = None if self._began_in_format_1 else 0.0
        self.folder.amend(env_pays=True)
        self.logs.restate_scores(own)
        self.evaluations = [] if own is None else [[steps, own] for steps, _ in self.evaluations]
        if episodes := self._model.ep_info_buffer:
            for entry in episodes:
                entry["r"] = 0.0
            if own is None:
                episodes.clear()

    def _faults(self) -> dict[str, Any]:
        return {"faults": dict(self._watch.by_kind), "faults_by_replica": dict(self._watch.by_place.most_common())}
