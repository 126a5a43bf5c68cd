"""One training job, from started workers to a saved and scored policy."""

import contextlib
import gc
import math
import time
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ..envs.errors import ConnectionFault, GymwireError
from ..workers.batches import allocate
from ..workers.heads import Diverged, Publisher
from ..workers.pool import Pool
from ..workers.rollouts import Episode
from ..workers.vec_env import PoolVecEnv
from .config.algorithm import Algorithm, Shell
from .config.settings import Settings
from .display import ProgressDisplay, say
from .learners.build import build_model, tune_process, why_lock_step
from .learners.feed import Feed
from .learners.threads import giving_way
from .runs.keeper import Keeper
from .scoring import Score, score
from .watch import Stopped, Watch

FRAMES_WITHOUT_REWARD = 1000


class Job(BaseCallback):
    """As a callback, it gets control between an update and the next rollout: the one point where all state agrees."""

    model: Any

    def __init__(
        self, settings: Settings, algorithm: Algorithm, callbacks: list[Any], pool: Pool, watch: Watch, keeper: Keeper
    ) -> None:
        super().__init__()
        self.settings, self.pool, self.watch, self.keeper = settings, pool, watch, keeper
        self._callbacks = callbacks
        algorithm.check_fit(Shell(pool.observation_space, pool.action_space))
        env = PoolVecEnv(pool)
        self._lock_step = why_lock_step(algorithm, algorithm.arguments(env))
        if self._lock_step and settings.eval.episodes and settings.eval.every and settings.borrows():
            raise GymwireError(
                f"eval.every cannot borrow the connections of a lock-step run ({self._lock_step}). "
                "Set eval.every=0 or eval.borrow=false."
            )
        model: Any = build_model(algorithm, env, settings.normalize, settings.seed, settings.device)
        self.model = model
        pool.begin()
        keeper.attach(model, pool, watch)
        self.seconds = keeper.seconds
        self.publisher = Publisher(model, len(pool.shards[0]), built_in=not self._lock_step)
        if not self._lock_step:
            model.feed = Feed(model, pool, self.publisher, keeper.logs.episode, bool(callbacks), self.seconds)
            # The workers hold the episodes, so SB3 has nothing to reset.
            model._last_obs = allocate(model.observation_space, model.n_envs)
            pool.install(self.publisher.plan, model.action_noise)
        else:
            env.seed(settings.seed + model.num_timesteps)
            if settings.eval.episodes:
                pool.install(self.publisher.plan)
        if settings.traced and not self._lock_step:
            model.start_tracing()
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
            final = self._evaluate(borrow=True) if self.settings.eval.episodes else None
        except (Exception, Stopped) as error:
            keeper.rescue(self._path())
            if isinstance(error, ConnectionFault):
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
        self.watch.check()
        steps, every = self.model.num_timesteps, self.settings.eval.every
        if every and self.settings.eval.episodes and steps // every > self.keeper.evaluated_at // every:
            result = self._evaluate(self.settings.borrows())
            say(" ".join([f"Evaluation at {steps:,} steps: {result}.", *result.caveats()]))
        if self.keeper.checkpoint_is_due():
            self.keeper.checkpoint()
        if steps > self._first_step and self._display.is_due():
            self._show_progress()

    def _on_step(self) -> bool:
        if self._lock_step:
            for replica in np.flatnonzero(self.locals["dones"]).tolist():
                entry = self.locals["infos"][replica]["episode"]
                self.keeper.logs.episode(
                    self.num_timesteps, Episode(0, replica, float(entry["r"]), int(entry["l"]), None)
                )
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

    def _evaluate(self, borrow: bool) -> Score:
        with self.keeper.timing("evaluation"):
            result = score(self.pool, self.publisher.weights(), self.settings, borrow)
            self.keeper.note_score(result)
        return result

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
