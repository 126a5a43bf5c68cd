"""Filling SB3's RolloutBuffer from one fragment."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from ...workers.batches import Batch, by_key, each, join, take
from .feed import Fed, Rows

# Observation values per forward pass: large enough to be fast, small enough to stay in the cache.
CHUNK_VALUES = 2**21
CHUNK_ROWS = 2048


class OnPolicyLearner(Fed, OnPolicyAlgorithm):
    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        rows = self.feed.fetch(n_rollout_steps)
        fragment, buffer = rows.fragment, rollout_buffer

        each(
            lambda ours, seen: np.copyto(ours, seen[:-1].reshape(ours.shape), "unsafe"), buffer.observations, rows.seen
        )
        buffer.actions[:] = fragment.actions.reshape(buffer.actions.shape)
        buffer.episode_starts[0], buffer.episode_starts[1:] = fragment.starts, rows.dones[:-1]
        # The value of what follows the fragment, and of what follows each truncation, comes from the same pass.
        truncations = np.flatnonzero(fragment.truncated[fragment.ending_index()])
        flat = each(lambda seen: seen.reshape(-1, *seen.shape[2:]), rows.seen)
        values, log_probs = self._assess(join([flat, take(rows.last_seen, truncations)]), buffer.actions)
        stored, following, terminal = np.split(values, [buffer.values.size, buffer.values.size + self.n_envs])
        buffer.values[:] = stored.reshape(buffer.values.shape)
        buffer.log_probs[:] = log_probs[: buffer.log_probs.size].reshape(buffer.log_probs.shape)

        if not self.feed.has_callbacks:
            self.feed.count(fragment.episodes, 0, n_rollout_steps)
        elif not self._announce(rows, callback, buffer):
            return False

        buffer.rewards[:] = rows.rewards
        steps, replicas = fragment.ending_index()
        buffer.rewards[steps[truncations], replicas[truncations]] += self.gamma * terminal
        buffer.pos, buffer.full = n_rollout_steps, True
        buffer.compute_returns_and_advantage(torch.from_numpy(following), rows.dones[-1])
        self._last_obs, self._last_episode_starts = each(np.array, take(rows.seen, -1)), rows.dones[-1]
        callback.update_locals({"rollout_buffer": buffer, "values": torch.from_numpy(following)[:, None]})
        callback.on_rollout_end()
        return True

    def dump_logs(self, iteration: int = 0) -> None:
        # SB3's own count starts again with each `learn`, and so with each resume.
        super().dump_logs(iteration and self.num_timesteps // (self.n_steps * self.n_envs))

    def _announce(self, rows: Rows, callback: BaseCallback, buffer: RolloutBuffer) -> bool:
        actions = rows.fragment.actions
        sent = self.feed.publisher.plan.to_env()(actions) if isinstance(self.action_space, spaces.Box) else actions
        values, log_probs = (
            torch.from_numpy(buffer.values[..., None]).unbind(),
            torch.from_numpy(buffer.log_probs).unbind(),
        )
        for step in range(len(actions)):
            infos = self.feed.announce(
                rows,
                step,
                callback,
                rollout_buffer=buffer,
                n_rollout_steps=len(actions),
                n_steps=step,
                obs_tensor=each(torch.from_numpy, take(rows.seen, step)),
                actions=actions[step],
                clipped_actions=sent[step],
                values=values[step],
                log_probs=log_probs[step],
            )
            if infos is None:
                return False
        return True

    def _assess(self, observations: Batch, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The value of each observation, and the log-probability of the actions that the first ones got."""
        count = len(next(iter(by_key(observations).values())))
        padded = np.zeros((count, actions.shape[-1]), np.float32)
        padded[: actions.size // actions.shape[-1]] = actions.reshape(-1, actions.shape[-1])
        row_values = sum(part[0].size for part in by_key(observations).values())
        size = min(max(CHUNK_VALUES // row_values, 1), CHUNK_ROWS)
        chunks = [
            self._evaluate(take(observations, slice(start, start + size)), padded[start : start + size])
            for start in range(0, count, size)
        ]
        values, log_probs = np.concatenate(chunks, axis=1)
        return values, log_probs

    @torch.no_grad()
    def _evaluate(self, observations: Batch, actions: np.ndarray) -> np.ndarray:
        tensors = each(lambda array: torch.as_tensor(array, device=self.device), (observations, actions))
        values, log_probs, _ = self.evaluate(*tensors)
        return torch.stack([values, log_probs]).cpu().numpy()

    def evaluate(self, observations: Any, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Values, log-probabilities and the entropy, or SB3's estimate of it, for actions as the buffer has them."""
        if isinstance(self.action_space, spaces.Discrete):
            actions = actions.long().flatten()
        values, log_probs, entropy = self.policy.evaluate_actions(observations, actions)
        return values.flatten(), log_probs, -log_probs if entropy is None else entropy
