"""What all learners do with the workers: fetch a fragment, normalise it, and tell the callbacks about it."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from ...workers.acting.collector import Completion, Episode, Fragment, Request
from ...workers.batches import Batch, by_key, each, join, take
from ...workers.policies.preprocessing import moments_of, observation_statistics
from ...workers.policies.weight_source import RecentObservations, WeightSource
from ...workers.pool import Pool
from ...workers.worlds.scores import ScoreUnit, add_episode
from .tracing import Traced


class Rows:
    """A fragment as SB3 would have seen it, one vector step at a time."""

    def __init__(self, fragment: Fragment, seen: Batch, last_seen: Batch, rewards: np.ndarray) -> None:
        self.fragment = fragment
        self.dones = fragment.terminated | fragment.truncated
        # Observations as the policy saw them, and rewards as the algorithm learns from them.
        self.seen, self.last_seen, self.rewards = seen, last_seen, rewards
        self.episodes, self.completions = _by_step(fragment.episodes), _by_step(fragment.completions)
        self._endings = {ending: at for at, ending in enumerate(fragment.endings)}

    def then(self, later: "Rows") -> "Rows":
        cut = self.fragment.cut_before(later.fragment)
        last_seen = join([self.last_seen, take(self.seen, (-1, cut)), later.last_seen])
        seen = join([take(self.seen, slice(-1)), later.seen])
        return Rows(self.fragment.then(later.fragment), seen, last_seen, join([self.rewards, later.rewards]))

    def infos(self, step: int) -> list[dict[str, Any]]:
        truncated = self.fragment.truncated[step].tolist()
        infos = [infos[step] for infos in self.fragment.infos] or [{} for _ in truncated]
        for info, flag in zip(infos, truncated, strict=True):
            info["TimeLimit.truncated"] = flag
        if self.fragment.infos:
            for replica in np.flatnonzero(self.dones[step]).tolist():
                infos[replica]["terminal_observation"] = take(self.last_seen, self._endings[step, replica])
        return infos


def _by_step(events: Iterable[Any]) -> dict[int, list[Any]]:
    grouped: dict[int, list[Any]] = {}
    for event in events:
        grouped.setdefault(event.step, []).append(event)
    return grouped


@dataclass
class Feed:
    """A learner's source of fragments."""

    model: BaseAlgorithm
    pool: Pool
    publisher: WeightSource
    sample: RecentObservations
    unit: ScoreUnit
    log_episode: Callable[[int, Episode], None]
    has_callbacks: bool
    seconds: dict[str, float]

    def fetch(self, steps: int, random_chances: Sequence[float] | None = None) -> Rows:
        """Young statistics move a lot with each step, so no part of a fragment is longer than all before it."""
        rows, done = None, 0
        while done < steps:
            end = min(steps, done + self._steps_seen())
            part = self._fetch(end - done, random_chances and random_chances[done:end])
            rows, done = rows.then(part) if rows else part, end
        assert rows
        return rows

    def _steps_seen(self) -> int:
        """By each replica, according to the observation statistics. Without any, there is no limit."""
        normalizer = self.model.get_vec_normalize_env()
        statistics = observation_statistics(normalizer)
        if not (normalizer and normalizer.training and statistics):
            return sys.maxsize
        running = next(iter(statistics.values()))
        if running.count < 1:
            self._add_to_statistics(self.pool.observe())
        return max(int(running.count) // self.model.n_envs, 1)

    def _fetch(self, steps: int, random_chances: Sequence[float] | None) -> Rows:
        noise = cloudpickle.dumps(self.model.action_noise) if self.model.action_noise else None
        request = Request(steps, self.publisher.weights(), self.has_callbacks, random_chances, noise)
        fragment, times = self.pool.collect(request)
        for part, seconds in zip(times._fields, times, strict=True):
            self.seconds[part] += seconds
        self.sample.add(take(fragment.observations, -1))
        # With the statistics that the workers had, which are only then brought up to date.
        seen, last_seen = self._see(fragment.observations), self._see(fragment.last_observations)
        return Rows(fragment, seen, last_seen, self._normalise(fragment))

    def announce(
        self, rows: Rows, step: int, callback: BaseCallback, **more_locals: Any
    ) -> list[dict[str, Any]] | None:
        """Count one vector step and call the callbacks. Returns its infos, or None if a callback says stop."""
        model, infos, episodes = self.model, rows.infos(step), rows.episodes.get(step, ())
        entries = self.count(episodes, rows.completions.get(step, ()), step, step + 1)
        if not self.has_callbacks:
            return infos
        for episode, entry in zip(episodes, entries, strict=True):
            add_episode(infos[episode.replica], dict(entry))
        if normalizer := model.get_vec_normalize_env():
            normalizer.old_obs = take(rows.fragment.observations, step + 1)
            normalizer.old_reward = rows.fragment.rewards[step]
        model._last_obs = take(rows.seen, step)
        row = {"new_obs": take(rows.seen, step + 1), "rewards": rows.rewards[step], "dones": rows.dones[step]}
        callback.update_locals({"self": model, "env": model.env, "infos": infos, **row, **more_locals})
        return infos if callback.on_step() else None

    def count(
        self, episodes: Iterable[Episode], completions: Iterable[Completion], first: int, end: int
    ) -> list[dict[str, Any]]:
        """Count the rows from `first` up to `end`, and the episodes that ended in them. Returns their entries."""
        model, entries = self.model, []
        assert model.ep_info_buffer is not None and model.ep_success_buffer is not None
        for episode in episodes:
            entries.append(self.unit.monitor_entry(episode.outcome, time.time() - model.start_time / 1e9))
            model.ep_info_buffer.append(entries[-1])
            self.log_episode(model.num_timesteps + (episode.step - first + 1) * model.n_envs, episode)
        model.ep_success_buffer.extend(each.success for each in completions if each.success is not None)
        model.num_timesteps += (end - first) * model.n_envs
        return entries

    def _see(self, observations: Batch) -> Batch:
        if moments := moments_of(self.model):
            return each(torch.Tensor.numpy, self.publisher.lens(observations, moments))
        return self.publisher.lens.transpose(observations)

    def _add_to_statistics(self, observations: Batch) -> None:
        for key, running in observation_statistics(self.model.get_vec_normalize_env()).items():
            running.update(by_key(observations)[key].astype(np.float64))

    def _normalise(self, fragment: Fragment) -> np.ndarray:
        """Add the fragment to VecNormalize's statistics, and scale its rewards as VecNormalize does."""
        normalizer = self.model.get_vec_normalize_env()
        if not normalizer:
            return fragment.rewards.copy()
        if normalizer.training:
            self._add_to_statistics(each(lambda part: part[1:].reshape(-1, *part.shape[2:]), fragment.observations))
        normalizer.returns[fragment.starts] = 0
        scaled = np.empty_like(fragment.rewards)
        for step, (rewards, dones) in enumerate(
            zip(fragment.rewards, fragment.terminated | fragment.truncated, strict=True)
        ):
            if normalizer.training:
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
