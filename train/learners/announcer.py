"""Doing for a rollout what SB3 does as each step happens: counting it, logging its episodes, calling the callbacks."""

import time
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from ...workers.acting.fragments import Episode
from ...workers.batches import take
from ...workers.internals.sb3_internals import AlgorithmInternals
from ...workers.worlds.scores import ScoreUnit, add_episode
from ..sources.rollout import Rollout

# Is told each finished episode, and the run's step count at its end.
LogEpisode = Callable[[int, Episode], None]


class Announcer:
    """The counter of a model's steps and episodes, which also calls its callbacks' `on_step`."""

    def __init__(self, model: BaseAlgorithm, unit: ScoreUnit, log_episode: LogEpisode) -> None:
        self._model, self._internals = model, AlgorithmInternals(model)
        self._unit, self._log_episode = unit, log_episode

    def count_all(self, rollout: Rollout) -> None:
        """For when no callback is there to be told."""
        before = self._model.num_timesteps
        for step in sorted(rollout.ends.keys() | rollout.episodes.keys()):
            self._model.num_timesteps = before + step * rollout.columns
            self.count(rollout, step)
        self._model.num_timesteps = before + rollout.steps * rollout.columns

    def count(self, rollout: Rollout, step: int) -> list[tuple[int, dict[str, Any]]]:
        """One step of every column. Returns the column and the Monitor entry of each episode that it ended."""
        model, entries = self._model, []
        assert model.ep_info_buffer is not None and model.ep_success_buffer is not None
        model.num_timesteps += rollout.columns
        for episode in rollout.episodes.get(step, ()):
            entry = self._unit.monitor_entry(episode.outcome, time.time() - model.start_time / 1e9)
            model.ep_info_buffer.append(entry)
            entries.append((episode.row // rollout.steps, entry))
            self._log_episode(model.num_timesteps, episode)
        for end in rollout.ends.get(step, ()):
            if end.segment.success is not None:
                model.ep_success_buffer.append(end.segment.success)
        return entries

    def announce(
        self, rollout: Rollout, step: int, infos: list[dict[str, Any]], callback: BaseCallback, **more_locals: Any
    ) -> bool:
        """Count one step, and show it to the callbacks. Returns False if one says stop."""
        model = self._model
        for column, entry in self.count(rollout, step):
            add_episode(infos[column], dict(entry))
        if normalizer := model.get_vec_normalize_env():
            normalizer.old_obs, normalizer.old_reward = rollout.shown_after(step, raw=True), rollout.raw_rewards[step]
        self._internals.last_observations = take(rollout.seen_timeline, step)
        more_locals.update(self=model, env=model.env, new_obs=rollout.shown_after(step), infos=infos)
        more_locals.update(rewards=rollout.rewards[step], dones=rollout.dones[step])
        callback.update_locals(more_locals)
        return callback.on_step()
