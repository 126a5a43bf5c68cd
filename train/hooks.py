"""What every job does between its updates."""

import math
import time
from typing import Any

from ..envs.connections.pairing import QUIET_S
from ..envs.errors import GymwireError
from ..workers.policies.weight_source import Diverged
from ..workers.pool import Meanwhile
from .background import BackgroundHook
from .loop import Hook
from .runs.logs.fault_log import FaultLog
from .runs.recorder import RunRecorder
from .signals import StopSignals

FRAMES_WITHOUT_REWARD = 1000
# However large a checkpoint grows, writing them takes no more than this share of the time.
MAX_CHECKPOINT_SHARE = 0.1
# The same for the silence that shows, before each, that the connections are in step.
MAX_SILENCE_SHARE = 0.02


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


class PunctualityLog(Hook):
    """The figures of real-time worlds so far, for the next row of the logs."""

    def __init__(self, model: Any, faults: FaultLog) -> None:
        self._model, self._faults = model, faults

    def after_updating(self) -> None:
        for name, value in self._faults.punctuality.figures().items():
            self._model.logger.record(f"real_time/{name}", value)


class Checkpoints(Hook):
    """A checkpoint at the start, one every `every_s`, and one at the end."""

    def __init__(self, recorder: RunRecorder, every_s: float) -> None:
        self._recorder, self._every_s, self._due_at = recorder, every_s, 0.0

    def before_training(self) -> None:
        self._write()

    def before_collecting(self) -> None:
        if self._is_due():
            self._write()

    def after_training(self) -> None:
        self._recorder.end_logs()
        self._write()

    def _is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def _write(self) -> None:
        started = time.monotonic()
        with self._recorder.stopwatch.timing("checkpoints"):
            self._recorder.confirm_pairing()
        silence_s = time.monotonic() - started
        self._recorder.checkpoint()
        self._plan_next(time.monotonic() - started - silence_s, silence_s)

    def _plan_next(self, writing_s: float, silence_s: float) -> None:
        pause_s = max(self._every_s, writing_s / MAX_CHECKPOINT_SHARE, silence_s / MAX_SILENCE_SHARE)
        self._due_at = time.monotonic() + pause_s


class BackgroundCheckpoints(Checkpoints):
    """The same, but training does not wait for the silence that those in between need."""

    def __init__(self, recorder: RunRecorder, every_s: float) -> None:
        super().__init__(recorder, every_s)
        self._background = BackgroundHook(self._is_due, self._write_meanwhile, recorder.stopwatch, "checkpoints")

    def before_collecting(self) -> None:
        self._background.before_collecting()

    def after_training(self) -> None:
        self._background.after_training()
        super().after_training()

    def close(self) -> None:
        self._background.close()

    def _write_meanwhile(self) -> Meanwhile[None]:
        def spent_s() -> float:
            return self._recorder.stopwatch.so_far()["checkpoints"]

        before_s = spent_s()
        yield from self._recorder.checkpoint_meanwhile()
        # Only the replicas that are slow to answer are silent for long, so the shortest silence stands for all.
        self._plan_next(spent_s() - before_s, QUIET_S)
