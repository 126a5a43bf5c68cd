"""What all learners do with the workers: fetch a fragment, normalise it, and tell the callbacks about it."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from ...workers.batches import Batch, by_key, each, take
from ...workers.heads import Publisher, moments_of, observation_statistics
from ...workers.pool import Pool
from ...workers.rollouts import Episode, Fragment, Request
from .tracing import Traced


class Rows:
    """A fragment as SB3 would have seen it, one vector step at a time."""

    def __init__(self, fragment: Fragment, seen: Batch, last_seen: Batch, rewards: np.ndarray) -> None:
        self.fragment = fragment
        self.dones = fragment.terminated | fragment.truncated
        # Observations as the policy saw them, and rewards as the algorithm learns from them.
        self.seen, self.last_seen, self.rewards = seen, last_seen, rewards
        self.episodes: dict[int, list[Episode]] = {}
        for episode in fragment.episodes:
            self.episodes.setdefault(episode.step, []).append(episode)
        self._endings = {ending: at for at, ending in enumerate(fragment.endings)}

    def infos(self, step: int) -> list[dict[str, Any]]:
        truncated = self.fragment.truncated[step].tolist()
        infos = [infos[step] for infos in self.fragment.infos] or [{} for _ in truncated]
        for info, flag in zip(infos, truncated, strict=True):
            info["TimeLimit.truncated"] = flag
        if self.fragment.infos:
            for replica in np.flatnonzero(self.dones[step]).tolist():
                infos[replica]["terminal_observation"] = take(self.last_seen, self._endings[step, replica])
        return infos


class Feed:
    def __init__(
        self,
        model: BaseAlgorithm,
        pool: Pool,
        publisher: Publisher,
        log_episode: Callable[[int, Episode], None],
        has_callbacks: bool,
        seconds: dict[str, float],
    ) -> None:
        self.model, self.pool, self.publisher, self._log_episode = model, pool, publisher, log_episode
        self.has_callbacks, self.seconds = has_callbacks, seconds

    def fetch(self, steps: int, random_chances: Sequence[float] | None = None) -> Rows:
        request = Request(steps, self.publisher.weights(), self.has_callbacks, random_chances)
        fragment, times = self.pool.collect(request)
        for part, seconds in zip(times._fields, times, strict=True):
            self.seconds[part] += seconds
        # With the statistics that the workers had, which are only then brought up to date.
        seen, last_seen = self._see(fragment.observations), self._see(fragment.last_observations)
        return Rows(fragment, seen, last_seen, self._normalise(fragment))

    def announce(
        self, rows: Rows, step: int, callback: BaseCallback, **more_locals: Any
    ) -> list[dict[str, Any]] | None:
        """Count one vector step and call the callbacks. Returns its infos, or None if a callback says stop."""
        model, infos, episodes = self.model, rows.infos(step), rows.episodes.get(step, ())
        self.count(episodes, step, step + 1)
        if not self.has_callbacks:
            return infos
        for episode in episodes:
            infos[episode.replica].setdefault("episode", self._monitor_entry(episode))
        if normalizer := model.get_vec_normalize_env():
            normalizer.old_obs = take(rows.fragment.observations, step + 1)
            normalizer.old_reward = rows.fragment.rewards[step]
        model._last_obs = take(rows.seen, step)
        row = {"new_obs": take(rows.seen, step + 1), "rewards": rows.rewards[step], "dones": rows.dones[step]}
        callback.update_locals({"self": model, "env": model.env, "infos": infos, **row, **more_locals})
        return infos if callback.on_step() else None

    def count(self, episodes: Iterable[Episode], first: int, end: int) -> None:
        """Count the rows from `first` up to `end`, and the episodes that ended in them."""
        model = self.model
        assert model.ep_info_buffer is not None and model.ep_success_buffer is not None
        for episode in episodes:
            model.ep_info_buffer.append(self._monitor_entry(episode))
            if episode.success is not None:
                model.ep_success_buffer.append(episode.success)
            self._log_episode(model.num_timesteps + (episode.step - first + 1) * model.n_envs, episode)
        model.num_timesteps += (end - first) * model.n_envs

    def _monitor_entry(self, episode: Episode) -> dict[str, Any]:
        return {"r": episode.reward, "l": episode.length, "t": time.time() - self.model.start_time / 1e9}

    def _see(self, observations: Batch) -> Batch:
        if moments := moments_of(self.model):
            return each(torch.Tensor.numpy, self.publisher.lens(observations, moments))
        return self.publisher.lens.transpose(observations)

    def _normalise(self, fragment: Fragment) -> np.ndarray:
        """Add the fragment to VecNormalize's statistics, and scale its rewards as VecNormalize does."""
        normalizer = self.model.get_vec_normalize_env()
        if not normalizer:
            return fragment.rewards.copy()
        for key, running in observation_statistics(normalizer).items():
            new = by_key(fragment.observations)[key][1:]
            running.update(new.reshape(-1, *new.shape[2:]).astype(np.float64))
        normalizer.returns[fragment.starts] = 0
        scaled = np.empty_like(fragment.rewards)
        for step, (rewards, dones) in enumerate(
            zip(fragment.rewards, fragment.terminated | fragment.truncated, strict=True)
        ):
            normalizer._update_reward(rewards)
            scaled[step] = normalizer.normalize_reward(rewards)
            normalizer.returns[dones] = 0
        return scaled


class Fed(Traced):
    """What the learners add to SB3's classes is left out of `save`, so that plain SB3 can load the file."""

    feed: Feed

    @property
    def may_be_changed(self) -> bool:
        return not hasattr(self, "feed") or self.feed.has_callbacks

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "feed", "_rows"]
