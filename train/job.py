"""One training job, from started workers to a saved and scored policy."""

import contextlib
import functools
import gc
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ..envs.errors import ConnectionFault, GymwireError
from ..workers.acting.collector import Episode
from ..workers.batches import allocate
from ..workers.policies.steps import Diverged
from ..workers.policies.weight_source import RecentObservations, WeightSource, evaluation_weights
from ..workers.pool import Pool
from ..workers.vec_env import PoolVecEnv
from .cli.display import ProgressDisplay, say
from .cluster.worlds import evaluation_borrows
from .config.algorithm import Algorithm, SpacesOnlyEnv
from .config.settings import Settings
from .learners.build import build_model, is_built_in, tune_process, why_lock_step
from .learners.feed import Feed
from .learners.replay_buffers import cut_all_episodes
from .learners.threads import giving_way
from .policy import rebuild
from .runs.logs.fault_log import FaultLog
from .runs.recorder import RunRecorder
from .runs.saved import archives
from .scoring import Score, score
from .signals import Stopped, StopSignals

FRAMES_WITHOUT_REWARD = 1000


class Job(BaseCallback):
    """As a callback, it gets control between an update and the next rollout: the one point where all state agrees."""

    model: Any

    def __init__(
        self,
        settings: Settings,
        algorithm: Algorithm,
        callbacks: list[Any],
        pool: Pool,
        watch: FaultLog,
        signals: StopSignals,
        keeper: RunRecorder,
    ) -> None:
        super().__init__()
        self.settings, self.pool, self.watch, self.keeper = settings, pool, watch, keeper
        self._callbacks, self._signals = callbacks, signals
        algorithm.check_fit(SpacesOnlyEnv(pool.observation_space, pool.action_space))
        self._env = env = PoolVecEnv(pool, keeper.unit)
        self._lock_step = why_lock_step(algorithm, algorithm.arguments(env))
        self._borrows = bool(settings.eval.episodes) and evaluation_borrows(pool, settings, bool(settings.eval.every))
        if self._borrows:
            pool.call("prepare_lending", setup=True)
        model: Any = build_model(algorithm, env, settings.normalize, settings.seed, settings.device)
        self.model = model
        pool.begin()
        self._sample = RecentObservations(pool.observe())
        keeper.attach(model, pool, watch, self._sample)
        self.seconds = keeper.seconds
        if self._lock_step:
            env.seed(settings.seed + model.num_timesteps)
        else:
            deploy = functools.partial(pool.deploy, "training")
            self.publisher = WeightSource(model, len(pool.shards[0]), True, self._sample, deploy, bool(callbacks))
            model.feed = Feed(
                model,
                pool,
                self.publisher,
                self._sample,
                keeper.unit,
                keeper.log_episode,
                bool(callbacks),
                self.seconds,
            )
            # The workers hold the episodes, so SB3 has nothing to reset.
            model._last_obs = allocate(model.observation_space, model.n_envs)
            if settings.traced:
                model.start_tracing()
            self.publisher.weights()
        self._threads = tune_process(model)
        self._first_step = model.num_timesteps
        self._updating_since: float | None = None

    def run(self) -> tuple[dict[str, Any], Score | None]:
        """The summary and the final score. Whatever ends the job early, a checkpoint is written first."""
        keeper = self.keeper
        self._introduce()
        keeper.checkpoint()
        try:
            self._learn()
            keeper.logs.end(self.model)
            keeper.checkpoint()
            final = self._evaluate(is_last=True) if self.settings.eval.episodes else None
        except (Exception, Stopped) as error:
            keeper.rescue(self._path(), error)
            if isinstance(error, ConnectionFault) and self._lock_step:
                raise GymwireError(f"{error}. A lock-step run cannot leave out a step, so it stops here.") from None
            raise
        return keeper.finish(final, self._path()), final

    def _learn(self) -> None:
        done, total = self.model.num_timesteps, self.settings.steps
        with contextlib.ExitStack() as stack:
            # A full collection would walk all of torch's objects again and again.
            gc.freeze()
            stack.callback(gc.unfreeze)
            self._display = stack.enter_context(contextlib.closing(ProgressDisplay(done, total)))
            stack.enter_context(giving_way())
            stack.enter_context(self.keeper.timing("total"))
            if done < total:
                self.model.learn(total - done, [self, *self._callbacks], reset_num_timesteps=False)
            self._end_update()
            self._show_progress()

    def _on_rollout_start(self) -> None:
        self._end_update()
        self._signals.check()
        steps, every = self.model.num_timesteps, self.settings.eval.every
        if every and self.settings.eval.episodes and steps // every > self.keeper.evaluated_at // every:
            result = self._evaluate(is_last=False)
            if self._lock_step:
                self._restart_cut_episodes()
            say(" ".join([f"Evaluation at {steps:,} steps: {result}.", *result.caveats()]))
        if self.keeper.checkpoint_is_due():
            self.keeper.checkpoint()
        if steps > self._first_step and self._display.is_due():
            self._show_progress()

    def _on_step(self) -> bool:
        if self._lock_step:
            self._sample.add(self._env.observations)
            for replica, outcome in enumerate(self._env.outcomes):
                if outcome:
                    self.keeper.log_episode(self.num_timesteps, Episode(0, replica, outcome))
        return True

    def _on_rollout_end(self) -> None:
        if not self.watch.has_reward and self.model.num_timesteps - self._first_step >= FRAMES_WITHOUT_REWARD:
            raise GymwireError(
                f'None of the first {FRAMES_WITHOUT_REWARD:,} frames had a "reward", so nothing can be learned. '
                "Send one in each frame, even if it is 0, or define reward(self, observe, action) on the Env."
            )
        self._updating_since = time.perf_counter()

    def _end_update(self) -> None:
        if self._updating_since:
            self.seconds["updates"] += time.perf_counter() - self._updating_since
            self._updating_since = None
            logged = self.logger.name_to_value.items()
            if not all(
                math.isfinite(value) for key, value in logged if key.startswith("train/") and key.endswith("loss")
            ):
                raise Diverged

    def _evaluate(self, is_last: bool) -> Score:
        def score_of(model: Any) -> Score:
            weights = evaluation_weights(model, is_built_in(model), self._sample, self.pool)
            return score(self.pool, weights, self.settings, self.keeper.unit, self._borrows, is_last)

        def score_again(file: Path) -> Score | None:
            try:
                stored = rebuild(file, archives.read(file) | {"algo": self.settings.algo})
            except GymwireError as error:
                say(f"{error}\nThis evaluation replaces it.", error=True)
                return None
            return score_of(stored.model)

        with self.keeper.timing("evaluation"):
            # The weights that may become the best have learned from all that came before.
            self.keeper.confirm_pairing()
            result = score_of(self.model)
            self.keeper.note_score(result, score_again)
        return result

    def _restart_cut_episodes(self) -> None:
        """A lock-step algorithm goes on from the observations that it holds, which a borrowing evaluation outdates."""
        if not any(self.pool.call("has_cut_episodes")):
            return
        model = self.model
        if buffer := getattr(model, "replay_buffer", None):
            cut_all_episodes(buffer)
        model._last_obs, model._last_episode_starts = model.env.reset(), np.ones(model.n_envs, bool)
        if normalizer := model.get_vec_normalize_env():
            model._last_original_obs = normalizer.get_original_obs()

    def _show_progress(self) -> None:
        if (updates := self._path()["updates"]) != self._told:
            self._told = updates
            say(f"Updates from here on: {updates}")
        rewards = [entry["r"] for entry in self.model.ep_info_buffer or ()]
        self._display.show(self.model.num_timesteps, float(np.mean(rewards)) if rewards else None, self.watch.by_kind)
        self.keeper.logs.flush()

    def _path(self) -> dict[str, str]:
        """How the steps and the updates are computed."""
        if self._lock_step:
            return {"acting": f"lock-step ({self._lock_step})", "updates": "the algorithm's own"}
        tracer, updates = self.model.tracer, f"SB3's own ({self.model.why_untraced})"
        if tracer:
            updates = f"torch ({tracer.obstacle})" if tracer.obstacle else "traced"
        return {"acting": self.publisher.path, "updates": updates}

    def _introduce(self) -> None:
        model, pool, path = self.model, self.pool, self._path()
        name = self.settings.algo["_target_"].replace(":", ".").rpartition(".")[2]
        say(f"Training {name} ({model.policy_class.__name__}) on {self.settings.env.id}, in {self.keeper.folder.shown}")
        for number, (shard, place) in enumerate(zip(pool.shards, pool.places, strict=True)):
            say(f"  worker {number}: {len(shard)} replica{'s' * (len(shard) > 1)} on {place}")
        threads = f"{self._threads} thread{'s' * (self._threads > 1)}"
        self._told = path["updates"]
        say(f"  acting: {path['acting']}; updates: {path['updates']}, on {model.device} with {threads}")
        if isinstance(model, OffPolicyAlgorithm):
            frequency, unit = self.model.train_freq
            ratio = 1 if model.gradient_steps < 0 else model.gradient_steps / (frequency * model.n_envs)
            per = "transition" if model.gradient_steps < 0 or unit.value == "step" else "episode"
            say(f"  {ratio:g} updates per {per} (algo.gradient_steps={model.gradient_steps})")
