"""Filling SB3's RolloutBuffer, and sb3-contrib's with masks or LSTM states, from one fragment."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from ...envs.errors import GymwireError
from ...workers.batches import each, take
from ...workers.internals.sb3_internals import AlgorithmInternals, replace_methods
from ...workers.libraries import is_stock
from ...workers.policies.steps import is_recurrent
from ..sources.fragment_source import FragmentSource
from ..sources.rollout import MixedRollout, Rollout
from .announcer import Announcer
from .assessment import Assessment, assess, assess_as_acted, assess_recurrent
from .recurrent import keep_stored_states
from .updater import Updater


class RolloutFiller:
    """The filler of an on-policy algorithm's buffer. It takes the place of the model's `collect_rollouts`."""

    def __init__(
        self, model: OnPolicyAlgorithm, source: FragmentSource, announcer: Announcer, updater: Updater
    ) -> None:
        self._model, self._internals = model, AlgorithmInternals(model)
        self._source, self._announcer, self._updater = source, announcer, updater
        replace_methods(model, collect_rollouts=self.collect_rollouts, dump_logs=self._dump_logs)

    def collect(self, callback: BaseCallback, log_interval: int) -> bool:
        model: Any = self._model
        self._log_interval = log_interval
        return self.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)

    def update(self) -> None:
        self._internals.update_progress()
        if self._iteration() % self._log_interval == 0:
            self._dump_logs(self._iteration())
        self._model.train()

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        model, buffer = self._model, rollout_buffer
        if not use_masking:
            raise GymwireError("MaskablePPO cannot learn with use_masking=False here. Use algo=ppo for that.")
        self._updater.stop_training_mode()
        buffer.reset()
        callback.on_rollout_start()
        rollout = self._source.fetch(n_rollout_steps)
        if is_recurrent(model.policy):
            assessment = assess_recurrent(model, rollout)
        elif self._source.weight_source.plan.with_values and rollout.raw.behaviour is not None:
            assessment = assess_as_acted(model, rollout)
        else:
            assessment = assess(model, rollout, self._updater.current_tracer())

        if isinstance(rollout, MixedRollout):
            # The ratio is against the weights that acted.
            assessment = assessment._replace(log_probs=rollout.log_probs)
            if assessment.lstm_states:
                keep_stored_states(buffer)

        fill = self._fill_at_once if is_stock(type(buffer)) and not assessment.lstm_states else self._add_step_by_step
        if not fill(buffer, rollout, assessment, callback):
            return False
        last_values = torch.from_numpy(assessment.last_values)
        buffer.compute_returns_and_advantage(last_values, rollout.dones[-1])
        if isinstance(rollout, MixedRollout):
            buffer.advantages *= rollout.weights / rollout.weights.mean()
        self._internals.last_observations = take(rollout.seen.last_observations, rollout.lasts)
        self._internals.last_episode_starts = rollout.dones[-1]
        callback.update_locals({"rollout_buffer": buffer, "values": last_values[:, None]})
        callback.on_rollout_end()
        return True

    def flush(self) -> None:
        """It holds nothing back."""

    def _fill_at_once(self, buffer: Any, rollout: Rollout, assessment: Assessment, callback: BaseCallback) -> bool:
        """For the buffers whose `add` only assigns."""
        seen = each(
            lambda like, part: part.reshape(like.shape), buffer.observations, rollout.by_step(rollout.seen.observations)
        )
        if self._source.is_observed:
            # A user's code may count on SB3's own layout.
            each(lambda ours, part: np.copyto(ours, part, "unsafe"), buffer.observations, seen)
        else:
            # SB3 can flatten the fragment's own layout for nothing, and images keep the env's, often the faster one.
            buffer.observations = each(
                lambda like, part: part.astype(like.dtype, copy=False), buffer.observations, seen
            )
        buffer.actions[:] = rollout.actions.reshape(buffer.actions.shape)
        buffer.episode_starts[0], buffer.episode_starts[1:] = rollout.starts, rollout.breaks[:-1]
        buffer.values[:], buffer.log_probs[:] = assessment.values, assessment.log_probs
        if rollout.raw.masks.size:
            buffer.action_masks[:] = rollout.by_step(rollout.raw.masks)

        bootstraps = self._bootstraps(rollout, assessment)
        if self._source.is_observed:
            announce = self._announcing(buffer, rollout, assessment, callback)
            for step in range(rollout.steps):
                if not announce(step):
                    return False
                buffer.rewards[step], buffer.pos = rollout.rewards[step] + bootstraps[step], step + 1
        else:
            self._announcer.count_all(rollout)
            buffer.rewards[:] = rollout.rewards + bootstraps
        buffer.pos, buffer.full = rollout.steps, True
        return True

    def _add_step_by_step(self, buffer: Any, rollout: Rollout, assessment: Assessment, callback: BaseCallback) -> bool:
        announce, bootstraps = (
            self._announcing(buffer, rollout, assessment, callback),
            self._bootstraps(rollout, assessment),
        )
        values, log_probs = torch.from_numpy(assessment.values), torch.from_numpy(assessment.log_probs)
        for step in range(rollout.steps):
            if not announce(step):
                return False
            buffer.add(
                take(rollout.seen_timeline, step),
                rollout.actions[step].reshape(rollout.columns, -1),
                rollout.rewards[step] + bootstraps[step],
                rollout.breaks[step - 1] if step else rollout.starts,
                values[step, :, None],
                log_probs[step],
                **self._extras(rollout, assessment, step),
            )
        return True

    def _extras(self, rollout: Rollout, assessment: Assessment, step: int) -> dict[str, Any]:
        """What else sb3-contrib's buffers take for a step."""
        if assessment.lstm_states:
            return {"lstm_states": assessment.lstm_states[step]}
        return {"action_masks": rollout.raw.masks[step :: rollout.steps]} if rollout.raw.masks.size else {}

    def _bootstraps(self, rollout: Rollout, assessment: Assessment) -> np.ndarray:
        """What SB3 adds to the reward of a truncated step. Any break that is no termination counts as one."""
        bootstraps = np.zeros_like(rollout.rewards)
        for end, value in zip(rollout.truncations, self._model.gamma * assessment.truncation_values, strict=True):
            bootstraps[end.step, end.column] = value
        return bootstraps

    def _announcing(
        self, buffer: RolloutBuffer, rollout: Rollout, assessment: Assessment, callback: BaseCallback
    ) -> Callable[[int], bool]:
        """A function that shows the callbacks a step with SB3's usual locals, and says whether to go on."""
        actions = sent = np.ascontiguousarray(rollout.actions)
        if isinstance(self._model.action_space, spaces.Box):
            sent = self._source.weight_source.plan.to_env()(actions)
        values = torch.from_numpy(np.ascontiguousarray(assessment.values)[..., None]).unbind()
        log_probs = torch.from_numpy(np.ascontiguousarray(assessment.log_probs)).unbind()
        observations = each(lambda part: list(torch.from_numpy(part)), rollout.seen_timeline)

        def announce(step: int) -> bool:
            # The buffer takes the state before a step, and callbacks see the one after it.
            states = assessment.lstm_states
            extras = {"lstm_states": states[step + 1]} if states else self._extras(rollout, assessment, step)
            return self._announcer.announce(
                rollout,
                step,
                rollout.infos(step),
                callback,
                rollout_buffer=buffer,
                n_rollout_steps=rollout.steps,
                n_steps=step,
                obs_tensor=take(observations, step),
                actions=actions[step],
                clipped_actions=sent[step],
                values=values[step],
                log_probs=log_probs[step],
                **extras,
            )

        return announce

    def _dump_logs(self, iteration: int = 0) -> None:
        type(self._model).dump_logs(self._model, iteration and self._iteration())

    def _iteration(self) -> int:
        """SB3's own count starts again with each `learn`, and so with each resume."""
        return self._model.num_timesteps // (self._model.n_steps * self._model.n_envs)
