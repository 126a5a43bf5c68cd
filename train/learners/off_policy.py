"""Filling SB3's ReplayBuffer from fragments."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from ...workers.batches import Batch, each, setter, take
from .feed import Fed, Rows
from .replay_buffers import mark_cut

# Warm-up does not depend on the weights, so it is fetched in fragments of up to this many transitions.
WARM_UP_TRANSITIONS = 256


class OffPolicyLearner(Fed, OffPolicyAlgorithm):
    # A fetched fragment with its raw observations before and after each step, and the next step to store.
    _rows: tuple[Rows, Batch, Batch, int] | None = None

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: Any = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        if self.feed.has_callbacks:
            self.policy.set_training_mode(False)
        callback.on_rollout_start()
        steps = episodes = 0
        while should_collect_more_steps(train_freq, steps, episodes):
            wanted = train_freq.frequency - steps if train_freq.unit == TrainFrequencyUnit.STEP else 1
            rows, before, after, step = self._rows or self._fetch(wanted, replay_buffer)
            self._rows = (rows, before, after, step + 1) if step + 1 < len(rows.dones) else None
            steps += 1

            actions, more = rows.fragment.actions[step], {}
            if self.feed.has_callbacks:
                sent = self.policy.unscale_action(actions) if self.policy.squash_output else actions
                more = {"actions": sent, "buffer_actions": actions, "replay_buffer": replay_buffer}
                more |= {"num_collected_steps": steps, "num_collected_episodes": episodes, "train_freq": train_freq}
            infos = self.feed.announce(rows, step, callback, **more)
            if infos is None:
                return RolloutReturn(steps * self.n_envs, episodes, continue_training=False)

            # The buffer holds raw values, and normalises them when it is sampled.
            rewards = (rows.fragment if self._vec_normalize_env else rows).rewards[step]
            replay_buffer.add(take(before, step), take(after, step), actions, rewards, rows.dones[step], infos)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            for _ in rows.completions.get(step, ()):
                episodes += 1
                self._episode_num += 1
                if log_interval and self._episode_num % log_interval == 0:
                    self.dump_logs()
        callback.on_rollout_end()
        return RolloutReturn(steps * self.n_envs, episodes, continue_training=True)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        # SB3 would make one noise per env, and save them. The workers have their own.
        noise, self.action_noise = self.action_noise, None
        try:
            return super()._setup_learn(*args, **kwargs)
        finally:
            self.action_noise = noise

    def random_chance(self, steps_ahead: int) -> float:
        """The chance of a random action after warm-up, this many environment steps from now."""
        return 0.0

    def _fetch(self, steps: int, buffer: ReplayBuffer) -> tuple[Rows, Batch, Batch, int]:
        warm_up = 0 if self.use_sde and self.use_sde_at_warmup else self.learning_starts - self.num_timesteps
        steps = max(steps, min(warm_up, WARM_UP_TRANSITIONS, self._total_timesteps - self.num_timesteps) // self.n_envs)
        aheads = range(0, steps * self.n_envs, self.n_envs)
        rows = self.feed.fetch(steps, [1.0 if ahead < warm_up else self.random_chance(ahead) for ahead in aheads])

        fragment, transpose = rows.fragment, self.feed.publisher.lens.transpose
        mark_cut(buffer, fragment.starts)
        after = each(np.array, take(fragment.observations, slice(1, None)))
        setter(after)(fragment.ending_index(), fragment.last_observations)
        return rows, transpose(fragment.observations), transpose(after), 0
