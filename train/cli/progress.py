"""What `train` prints while a job runs."""

import datetime
import math
import sys
import time

import numpy as np
import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ...workers.hosts.session import inside_ray_job
from ..job import Job
from ..learners.fragment_learner import FragmentLearner
from ..learners.learner import Learner
from ..learners.threads import count_cores
from ..loop import Hook
from ..sources.advice import advise
from .display import counts_by_kind, say

LINE_EVERY_S = 5
# By then the first recordings no longer weigh much.
ADVICE_AFTER_S = 5


class ProgressDisplay:
    """A bar on a terminal, and a plain line every few seconds anywhere else."""

    def __init__(self, done: int, total: int) -> None:
        self._total, self._first, self._started = total, done, time.monotonic()
        self._next = 0.0
        self._bar = None
        if sys.stdout.isatty():
            columns = BarColumn(20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, auto_refresh=False, console=Console(soft_wrap=True))
            self._task = self._bar.add_task("starting", total=total, completed=done)
            self._bar.start()

    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def show(self, steps: int, mean_reward: float | None, faults: dict[str, int]) -> None:
        now = time.monotonic()
        self._next = now + (0.25 if self._bar else LINE_EVERY_S)
        speed = (steps - self._first) / (now - self._started)
        left = datetime.timedelta(seconds=round(max(self._total - steps, 0) / speed)) if speed else "?"
        parts = [f"{steps:,}/{self._total:,} steps", f"{speed:,.0f} steps/s"]
        parts += [f"mean reward {'?' if mean_reward is None else format(mean_reward, ',.4g')}", f"{left} left"]
        if faults:
            parts.append(f"faults: {counts_by_kind(faults)}")
        if self._bar:
            self._bar.update(self._task, completed=steps, description=" | ".join(parts), refresh=True)
        else:
            say(" | ".join(parts))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


class ProgressReport(Hook):
    """The lines that introduce a job, and then its progress."""

    def __init__(self, job: Job, learner: Learner) -> None:
        self._job, self._learner, self._model = job, learner, learner.model
        self._first_step, self._updates_path = learner.model.num_timesteps, learner.paths()["updates"]
        self._display: ProgressDisplay | None = None

    def before_training(self) -> None:
        job, model, paths = self._job, self._model, self._learner.paths()
        name = f"{job.algorithm.name} ({model.policy_class.__name__})"
        say(f"Training {name} on {job.settings.env.id}, in {job.recorder.folder.shown}")
        for number, (shard, place) in enumerate(zip(job.pool.shards, job.pool.places, strict=True)):
            say(f"  worker {number}: {_count(len(shard), 'replica')} on {place}")
        if job.pool.is_crowd:
            agents, envs = _count(job.pool.agents, "agent"), _count(model.n_envs, "env")
            say(f"  each replica counts for {agents}, so SB3 sees {envs}")
        threads = _count(torch.get_num_threads(), "thread")
        say(f"  acting: {paths['acting']}; updates: {paths['updates']}, on {model.device} with {threads}")
        if isinstance(model, OffPolicyAlgorithm):
            frequency, unit = self._model.train_freq
            ratio = 1 if model.gradient_steps < 0 else model.gradient_steps / (frequency * model.n_envs)
            per = "transition" if model.gradient_steps < 0 or unit.value == "step" else "episode"
            say(f"  {ratio:g} updates per {per} (algo.gradient_steps={model.gradient_steps})")
        self._display = ProgressDisplay(model.num_timesteps, job.settings.steps)
        # Where the outside sets the pace or the number of worlds, there is no advice to give.
        env = job.settings.env
        self._started, self._has_advised = time.monotonic(), bool(env.period_s) or env.has_one_door()
        self._earlier_evaluation_s = job.recorder.stopwatch.so_far()["evaluation"]

    def before_collecting(self) -> None:
        if self._model.num_timesteps > self._first_step and self._display and self._display.is_due():
            self._show(self._display)

    def after_updating(self) -> None:
        elapsed_s = time.monotonic() - self._started
        if self._has_advised or elapsed_s < ADVICE_AFTER_S or not isinstance(self._learner, FragmentLearner):
            return
        self._has_advised, job = True, self._job
        # On a cluster, the workers may have any cores.
        cores = math.inf if job.settings.ray.address or inside_ray_job() else count_cores()
        paused_s = job.recorder.stopwatch.so_far()["evaluation"] - self._earlier_evaluation_s
        for line in advise(
            self._learner.source.record, elapsed_s - paused_s, job.pool.replicas, len(job.pool.shards), cores
        ):
            say(line)

    def after_training(self) -> None:
        if self._display:
            self._show(self._display)

    def close(self) -> None:
        if self._display:
            self._display.close()

    def _show(self, display: ProgressDisplay) -> None:
        if (path := self._learner.paths()["updates"]) != self._updates_path:
            self._updates_path = path
            say(f"Updates from here on: {path}")
        rewards = [entry["r"] for entry in self._model.ep_info_buffer or ()]
        display.show(self._model.num_timesteps, float(np.mean(rewards)) if rewards else None, self._job.faults.by_kind)
        self._job.recorder.logs.flush()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number > 1)}"
