"""Filling SB3's RolloutBuffer from one fragment."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from ...workers.batches import Batch, by_key, each, join, take
from .feed import Fed, Rows

# Observation values per forward pass: large enough to be fast, small enough to stay in the cache.
CHUNK_VALUES = 2**21
CHUNK_ROWS = 2048


class _Chunk(NamedTuple):
    observations: Any
    actions: Any


def _by_replica(like: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """A copy that SB3 can flatten for nothing, and whose images keep the env's layout, often the faster one."""
    steps, replicas, *shape = like.shape
    stored = np.empty_like(seen, like.dtype, shape=(replicas, steps, *shape)).swapaxes(0, 1)
    stored[...] = seen
    return stored


def _flat(stored: np.ndarray) -> np.ndarray:
    return stored.swapaxes(0, 1).reshape(-1, *stored.shape[2:])


class OnPolicyLearner(Fed, OnPolicyAlgorithm):
    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        rows = self.feed.fetch(n_rollout_steps)
        fragment, buffer = rows.fragment, rollout_buffer

        seen = each(lambda like, part: part[:-1].reshape(like.shape), buffer.observations, rows.seen)
        if self.feed.has_callbacks or type(buffer) not in (RolloutBuffer, DictRolloutBuffer):
            # A user's code may count on SB3's own layout.
            each(lambda ours, part: np.copyto(ours, part, "unsafe"), buffer.observations, seen)
        else:
            buffer.observations = each(_by_replica, buffer.observations, seen)
        buffer.actions[:] = fragment.actions.reshape(buffer.actions.shape)
        buffer.episode_starts[0], buffer.episode_starts[1:] = fragment.starts, rows.dones[:-1]
        # The value of what follows the fragment, and of what follows each truncation, comes from the same pass.
        steps, replicas = fragment.ending_index()
        truncations = np.flatnonzero(fragment.truncated[steps, replicas])
        flat = each(_flat, buffer.observations)
        others = join([take(rows.seen, -1), take(rows.last_seen, truncations)])
        values, log_probs = self._assess(flat, others, _flat(buffer.actions))
        stored, following, terminal = np.split(values, [buffer.values.size, buffer.values.size + self.n_envs])
        buffer.values[:] = stored.reshape(self.n_envs, -1).T
        buffer.log_probs[:] = log_probs[: buffer.log_probs.size].reshape(self.n_envs, -1).T

        if not self.feed.has_callbacks:
            self.feed.count(fragment.episodes, fragment.completions, 0, n_rollout_steps)
        elif not self._announce(rows, callback, buffer):
            return False

        buffer.rewards[:] = rows.rewards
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
            buffer.rewards[step], buffer.pos = rows.rewards[step], step + 1
        return True

    def _assess(self, observations: Batch, others: Batch, actions: np.ndarray) -> np.ndarray:
        """The values of the observations and then the others, and in a second row the actions' log-probabilities."""
        count = len(actions) + len(next(iter(by_key(others).values())))
        # Chunks of one size for the whole run, so that one recording serves them all.
        usual_count = len(actions) + 2 * self.n_envs
        row_values = sum(part[0].size for part in by_key(observations).values())
        chunks = math.ceil(usual_count / min(max(CHUNK_VALUES // row_values, 1), CHUNK_ROWS))
        size = math.ceil(usual_count / chunks)
        rows = math.ceil(count / size) * size

        def padded(*parts: np.ndarray) -> np.ndarray:
            """With a real row, since a network may be undefined on zeros."""
            shape, filled = parts[0].shape[1:], sum(map(len, parts))
            whole = np.empty_like(parts[0], shape=(rows, *shape))
            np.concatenate([part.reshape(-1, *shape) for part in parts], out=whole[:filled])
            whole[filled:] = whole[0]
            return whole

        whole = each(padded, observations, others), padded(actions).astype(np.float32)
        tracer, results = self.current_tracer(), []
        for start in range(0, rows, size):
            chunk = take(whole, slice(start, start + size))
            if tracer:
                results.append(tracer.run(self._score, _Chunk(*chunk), size=2 * size).reshape(2, size).copy())
            else:
                tensors = each(lambda array: torch.as_tensor(array, device=self.device), chunk)
                results.append(torch.stack(self._score(_Chunk(*tensors))).cpu().numpy())
        return np.concatenate(results, axis=1)[:, :count]

    def _score(self, chunk: _Chunk, *_: Any) -> list[torch.Tensor]:
        with torch.no_grad():
            return list(self.evaluate(*chunk)[:2])

    def evaluate(self, observations: Any, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Values, log-probabilities and the entropy, or SB3's estimate of it, for actions as the buffer has them."""
        if isinstance(self.action_space, spaces.Discrete):
            actions = actions.long().flatten()
        values, log_probs, entropy = self.policy.evaluate_actions(observations, actions)
        return values.flatten(), log_probs, -log_probs if entropy is None else entropy
