"""Filling a replay buffer from fragments."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from ...workers.batches import Batch, take
from ...workers.internals.sb3_internals import AlgorithmInternals, keep_one_action_noise, replace_methods
from ...workers.libraries import extends_contrib, is_stock
from ..sources.fragment_source import FragmentSource
from ..sources.mixed_source import MixedSource
from ..sources.rollout import Rollout
from .announcer import Announcer
from .mixed_replay import MixedReplayWriter
from .replay_buffers import ReplayWriter, Transitions
from .updater import Updater

# Warm-up does not depend on the weights, so it is fetched in fragments of up to this many transitions.
WARM_UP_TRANSITIONS = 256


class _FetchedStep(NamedTuple):
    """A step of a rollout, with the env's own observations before and after it."""

    rollout: Rollout
    step: int
    before: Batch
    after: Batch


class ReplayFiller:
    """The filler of an off-policy algorithm's buffer. It takes the place of the model's `collect_rollouts`."""

    def __init__(
        self, model: OffPolicyAlgorithm, source: FragmentSource, announcer: Announcer, updater: Updater
    ) -> None:
        self._model: Any = model
        self._internals, self._source, self._announcer = AlgorithmInternals(model), source, announcer
        self._updater, self._writer = updater, self._writer_for(model.replay_buffer)
        self._fetched: Iterator[_FetchedStep] = iter(())
        self._is_greedy = isinstance(model, DQN) or extends_contrib(type(model), "QRDQN")
        self._follows_schedule = not self._internals.has_own_after_step()
        if not is_stock(type(self._writer.buffer).add) or getattr(model.replay_buffer, "copy_info_dict", False):
            source.wants_infos = True
        replace_methods(model, collect_rollouts=self.collect_rollouts)
        keep_one_action_noise(model)

    def collect(self, callback: BaseCallback, log_interval: int) -> bool:
        model = self._model
        arguments = model.train_freq, model.replay_buffer, None, model.learning_starts, log_interval
        self._collected, _, goes_on = self.collect_rollouts(model.env, callback, *arguments)
        return goes_on

    def update(self) -> None:
        model = self._model
        gradient_steps = model.gradient_steps if model.gradient_steps >= 0 else self._collected
        if gradient_steps and model.num_timesteps > model.learning_starts:
            model.train(batch_size=model.batch_size, gradient_steps=gradient_steps)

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
        model, internals = self._model, self._internals
        self._updater.stop_training_mode()
        callback.on_rollout_start()
        if replay_buffer is not self._writer.buffer:
            self._writer = self._writer_for(replay_buffer)
        steps = episodes = 0
        while should_collect_more_steps(train_freq, steps, episodes):
            if not (fetched := next(self._fetched, None)):
                wanted = train_freq.frequency - steps if train_freq.unit == TrainFrequencyUnit.STEP else 1
                self._fetched = self._fetch(wanted, steps, learning_starts)
                continue
            rollout, step, before, after = fetched
            actions, infos, steps = rollout.actions[step], rollout.infos(step), steps + 1
            if self._source.wants_infos:
                more = {"actions": model.policy.unscale_action(actions) if model.policy.squash_output else actions}
                more |= {"buffer_actions": actions, "replay_buffer": replay_buffer, "train_freq": train_freq}
                more |= {"num_collected_steps": steps, "num_collected_episodes": episodes}
                if not self._announcer.announce(rollout, step, infos, callback, **more):
                    return RolloutReturn(steps * model.n_envs, episodes, continue_training=False)
            else:
                self._announcer.count(rollout, step)

            # The buffer holds raw values, and normalises them when it is sampled.
            rewards = (rollout.raw_rewards if model.get_vec_normalize_env() else rollout.rewards)[step]
            ended = rollout.ends.get(step, ())
            cut = [end.column for end in ended if end.segment.ending == "cut"]
            row = Transitions(before, after, actions, rewards, rollout.dones[step], infos)
            self._writer.add(row, cut, is_last=step == rollout.steps - 1)
            if self._source.is_observed:
                internals.last_observations = rollout.shown_after(step)
                internals.last_raw_observations = self._source.transpose(rollout.shown_after(step, raw=True))
            internals.update_progress()
            internals.after_step()
            for _ in range(len(ended) - len(cut)):
                episodes += 1
                internals.episodes += 1
                if log_interval and internals.episodes % log_interval == 0:
                    model.dump_logs()
        callback.on_rollout_end()
        return RolloutReturn(steps * model.n_envs, episodes, continue_training=True)

    def flush(self) -> None:
        self._writer.finish()

    def _writer_for(self, buffer: Any) -> ReplayWriter:
        is_mixed = isinstance(self._source, MixedSource)
        return MixedReplayWriter(buffer, self._model.n_envs) if is_mixed else ReplayWriter(buffer)

    def _fetch(self, steps: int, first_step: int, learning_starts: int) -> Iterator[_FetchedStep]:
        model = self._model
        warm_up = 0 if model.use_sde and model.use_sde_at_warmup else learning_starts - model.num_timesteps
        remaining = self._internals.total_steps - model.num_timesteps
        steps = max(steps, min(warm_up, WARM_UP_TRANSITIONS, remaining) // model.n_envs)
        aheads = range(0, steps * model.n_envs, model.n_envs)
        chances = [1.0 if ahead < warm_up else self._random_chance(ahead) for ahead in aheads]
        rollout = self._source.fetch(steps, first_step, chances)
        self._writer.begin_fragment(rollout)
        before, after = map(self._source.transpose, (rollout.raw_timeline, rollout.raw_successors))
        return (_FetchedStep(rollout, step, take(before, step), take(after, step)) for step in range(steps))

    def _random_chance(self, steps_ahead: int) -> float:
        """The chance of a random action after warm-up, this many environment steps from now."""
        model = self._model
        if not self._is_greedy:
            return 0.0
        if not (steps_ahead and self._follows_schedule):
            return model.exploration_rate
        return model.exploration_schedule(1 - (model.num_timesteps + steps_ahead) / self._internals.total_steps)
