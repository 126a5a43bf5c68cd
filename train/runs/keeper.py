"""Keeps a job's folder up to date: logs, checkpoints, the best policy, the summary and the mirror."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...envs.errors import GymwireError
from ...workers.heads import Diverged
from ...workers.pool import Pool
from ..config.job_config import JobConfig
from ..display import say
from ..scoring import Score
from ..watch import Watch
from . import archives
from .card import check_spaces, write_card
from .folder import FORMAT, RunFolder, write_json
from .logs import Logs
from .storage import Mirror

# However large a checkpoint grows, writing them takes no more than this share of the time.
MAX_CHECKPOINT_SHARE = 0.1
_PARTS = ("waiting", "envs", "inference", "updates", "evaluation", "checkpoints")


class Keeper:
    """`resumed` is the checkpoint to continue from."""

    def __init__(self, config: JobConfig, folder: RunFolder, mirror: Mirror | None, resumed: Path | None) -> None:
        self._config, self.settings, self.folder = config, config.settings, folder
        self._mirror, self._resumed = mirror, resumed
        self._state = archives.read(resumed, archives.STATE) if resumed else {}
        self.seconds: dict[str, float] = dict.fromkeys(("total", *_PARTS), 0.0) | self._state.get("seconds", {})
        self.evaluations: list[list[float]] = self._state.get("evaluations", [])
        self.evaluated_at: int = self._state.get("evaluated_at", 0)
        best = archives.read(folder.best) if folder.best.exists() else None
        # Seeds that faults left unfinished are the long episodes, so a mean without them ranks below any with them.
        self._best: tuple[int, float] | None = (-best.get("unfinished", 0), best["score"]) if best else None
        self._next_checkpoint = 0.0
        self.first_step: int = archives.read(resumed)["steps"] if resumed else 0
        self._running: dict[str, float] = {}
        self._closing = contextlib.ExitStack()

    def attach(self, model: Any, pool: Pool, watch: Watch) -> None:
        """The job is ready to train. Nothing in the folder has changed before this."""
        self._model, self._watch = model, watch
        if self._resumed:
            check_spaces(archives.read(self._resumed), pool)
        self._card = write_card(self._config, pool)
        self.logs = Logs(self.folder.path, pool.shards, self._state.get("logs", {}), bool(model.verbose))
        self._closing.callback(self.logs.close)
        self._closing.callback(setattr, watch, "on_fault", watch.on_fault)
        model.set_logger(self.logs.logger)
        watch.on_fault = lambda fault: self.logs.fault(model.num_timesteps, fault)
        watch.by_kind.update(self._state.get("faults", {}))
        watch.by_place.update(self._state.get("faults_by_replica", {}))
        if self._resumed:
            archives.restore(self._resumed, model)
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

    def checkpoint(self) -> None:
        started, model = time.monotonic(), self._model
        if not all(parameter.isfinite().all() for parameter in model.policy.parameters()):
            raise Diverged
        seconds = self.seconds | {
            part: self.seconds[part] + time.perf_counter() - at for part, at in self._running.items()
        }
        with self.timing("checkpoints"):
            state = {"seconds": seconds, "evaluations": self.evaluations, "evaluated_at": self.evaluated_at}
            path = self.folder.checkpoint(model.num_timesteps)
            try:
                archives.save(path, model, self._card, {**state, **self._faults(), "logs": self.logs.mark()})
                archives.save(self.folder.last, model, self._card)
            except OSError as error:
                raise GymwireError(
                    f"Cannot write a checkpoint to {self.folder.shown}: {error}. The earlier ones are intact."
                ) from None
            for old in self.folder.checkpoints()[: -self.settings.checkpoint.keep]:
                old.unlink()
            try:
                self.upload()
            except GymwireError as error:
                say(f"{error}\nTraining goes on, and the next checkpoint tries again.", error=True)
        now = time.monotonic()
        self._next_checkpoint = now + max(self.settings.checkpoint.every_s, (now - started) / MAX_CHECKPOINT_SHARE)

    def note_score(self, score: Score) -> None:
        steps = self.evaluated_at = self._model.num_timesteps
        if score.mean is None or score.length is None:
            return
        self.evaluations = [*(entry for entry in self.evaluations if entry[0] != steps), [steps, score.mean]]
        self.logs.record_now(steps, {"eval/mean_reward": score.mean, "eval/mean_ep_length": score.length})
        unfinished = len(score.unfinished)
        if self._best is None or (-unfinished, score.mean) >= self._best:
            self._best = -unfinished, score.mean
            archives.save(self.folder.best, self._model, {**self._card, "score": score.mean, "unfinished": unfinished})

    def rescue(self, path: dict[str, str]) -> None:
        """Save what can be saved of a job that is ending early, without hiding why it ends."""
        try:
            self.checkpoint()
            self.finish(None, path, finished=False)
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
        from .plot import plot_rewards

        steps, total_s = self._model.num_timesteps, self.seconds["total"]
        seconds = {part: round(self.seconds[part], 3) for part in _PARTS}
        summary = {
            "format": FORMAT,
            "finished": finished,
            "steps": steps,
            "steps_per_second": steps / total_s if total_s else 0.0,
            **(score.summary() if score else {"eval_mean_reward": None}),
            "best_mean_reward": self._best and self._best[1],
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

    def _faults(self) -> dict[str, Any]:
        return {"faults": dict(self._watch.by_kind), "faults_by_replica": dict(self._watch.by_place.most_common())}

    def upload(self) -> None:
        if self._mirror:
            self._mirror.upload(self.folder.path)
