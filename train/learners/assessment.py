"""The values and log-probabilities of a rollout, which the learner computes in bulk where workers do not."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor

from ...workers.batches import Batch, by_key, count_rows, each, take
from ...workers.internals.sb3_internals import AlgorithmInternals
from ...workers.libraries import is_stock
from ...workers.policies.steps import lstm_state
from ..sources.rollout import MixedRollout, Rollout
from .tracing import Tracer

# Observation values per forward pass: large enough to be fast, small enough to stay in the cache.
CHUNK_VALUES = 2**21
CHUNK_ROWS = 2048


class Assessment(NamedTuple):
    """What an on-policy buffer holds beside the steps themselves."""

    # By step and column.
    values: np.ndarray
    log_probs: np.ndarray
    # Of what follows each column's last step, and each of the rollout's `truncations`.
    last_values: np.ndarray
    truncation_values: np.ndarray
    # A recurrent policy's, before each step and after the last.
    lstm_states: list[Any]


class _Chunk(NamedTuple):
    """The rows of one forward pass."""

    observations: Any
    actions: Any
    masks: Any


def evaluate(model: Any, observations: Any, actions: torch.Tensor, **mask: Any) -> tuple[torch.Tensor, ...]:
    """Values, log-probabilities and the entropy, or SB3's estimate of it, for actions as a buffer has them."""
    if isinstance(model.action_space, spaces.Discrete):
        actions = actions.long().flatten()
    values, log_probs, entropy = model.policy.evaluate_actions(observations, actions, **mask)
    return values.flatten(), log_probs, -log_probs if entropy is None else entropy


def assess(model: OnPolicyAlgorithm, rollout: Rollout, tracer: Tracer | None) -> Assessment:
    """For a policy without a state, whose steps are independent. One pass covers all that is to be bootstrapped too."""
    policy: Any = model.policy
    seen, steps = rollout.seen, len(rollout.seen.rewards)
    # SB3 takes its values from `forward` and `predict_values`, which a user's policy may answer in its own way.
    is_one_pass = is_stock(type(policy)) or all(
        is_stock(getattr(type(policy), name)) for name in ("forward", "predict_values", "evaluate_actions")
    )
    following = rollout.to_bootstrap_from()
    count = steps + count_rows(following)
    # Chunks of one size for the whole run, so that one recording serves them all.
    usual_count, row_values = steps + 2 * rollout.columns, sum(part[0].size for part in by_key(following).values())
    size = math.ceil(usual_count / math.ceil(usual_count / min(max(CHUNK_VALUES // row_values, 1), CHUNK_ROWS)))

    def padded(*parts: np.ndarray) -> np.ndarray:
        """With a real row, since a network may be undefined on zeros."""
        whole, filled = (
            np.empty_like(parts[0], shape=(-(-count // size) * size, *parts[0].shape[1:])),
            sum(map(len, parts)),
        )
        np.concatenate(parts, out=whole[:filled])
        whole[filled:] = whole[0]
        return whole

    def score(chunk: _Chunk, *_: Any) -> tuple[torch.Tensor, ...]:
        mask = {"action_masks": chunk.masks} if chunk.masks.numel() else {}
        with torch.no_grad():
            if is_one_pass and seen.behaviour is not None:
                # The workers have given the log-probabilities, so the policy's own network need not run.
                return (policy.predict_values(chunk.observations).flatten(),) * 2
            if is_one_pass:
                return evaluate(model, chunk.observations, chunk.actions, **mask)[:2]
            _, values, _ = policy(chunk.observations, deterministic=True, **mask)
            actions = chunk.actions if model.action_space.shape else chunk.actions[:, 0]
            return values.flatten(), policy.get_distribution(chunk.observations, **mask).log_prob(actions)

    actions = seen.actions.reshape(steps, -1).astype(np.float32)
    whole, results = (each(padded, seen.observations, following), padded(actions), padded(seen.masks)), []
    for start in range(0, count, size):
        chunk = take(whole, slice(start, start + size))
        if tracer:
            results.append(tracer.run(score, _Chunk(*chunk), size=2 * size, is_update=False).reshape(2, size).copy())
        else:
            tensors = each(lambda array: torch.as_tensor(array, device=model.device), chunk)
            results.append(torch.stack(score(_Chunk(*tensors))).cpu().numpy())
    values, log_probs = np.concatenate(results, axis=1)
    if not is_one_pass:
        with torch.no_grad():
            values[steps:count] = policy.predict_values(obs_as_tensor(following, model.device)).flatten().cpu().numpy()
    of_steps, last_values = values[:steps], values[steps : steps + rollout.columns]
    truncation_values = values[steps + rollout.columns : count]
    return Assessment(rollout.by_step(of_steps), rollout.by_step(log_probs[:steps]), last_values, truncation_values, [])


@torch.no_grad()
def assess_as_acted(model: OnPolicyAlgorithm, rollout: Rollout) -> Assessment:
    """For steps that bring their values. Only what is to be bootstrapped is left to compute."""
    assert rollout.raw.behaviour is not None
    following = rollout.to_bootstrap_from()
    values = model.policy.predict_values(obs_as_tensor(following, model.device)).flatten().cpu().numpy()
    acted = rollout.by_step(rollout.raw.behaviour)
    return Assessment(acted["value"], acted["log_prob"], values[: rollout.columns], values[rollout.columns :], [])


@torch.no_grad()
def assess_recurrent(model: OnPolicyAlgorithm, rollout: Rollout) -> Assessment:
    """Turn by turn, from the LSTM states that each replica's last rollout has left."""
    policy: Any = model.policy
    internals, seen, is_mixed = AlgorithmInternals(model), rollout.seen, isinstance(rollout, MixedRollout)

    def tensor(arrays: Batch) -> Any:
        return obs_as_tensor(arrays, model.device)

    def named(stacked: torch.Tensor) -> Any:
        return internals.last_lstm_states._make(map(tuple, stacked.contiguous()))

    # By [actor or critic, hidden or cell, layer, replica or row, unit].
    states = _stacked(internals.last_lstm_states)
    states = torch.nn.functional.pad(states, (0, 0, 0, max(rollout.stream_limit - states.shape[3], 0)))
    before, after = states.new_empty(2, *states.shape[:3], len(seen), states.shape[4])
    starts, actions = tensor(seen.episode_starts().astype(np.float32)), tensor(seen.actions).float()
    actions = actions.reshape(len(seen), -1) if model.action_space.shape else actions
    if not is_mixed:
        # The actor goes on from the very state that the workers had. But before an episode's start SB3 stores the old
        # episode's last state, which nothing reads.
        theirs = torch.stack(lstm_state(tensor(seen.first_states[rollout.firsts]), policy))
        states[0] = torch.where(tensor(rollout.starts[:, None]), states[0], theirs)
    values, log_probs = starts.new_empty(2, len(seen))
    for replicas, rows in rollout.turns():
        before[..., rows, :] = state = states[..., replicas, :]
        observations = tensor(each(np.ascontiguousarray, take(seen.observations, rows)))
        _, value, _, state = policy(observations, named(state), starts[rows], deterministic=True)
        # `forward` has just given the policy's distribution its parameters.
        values[rows], log_probs[rows] = value.flatten(), policy.action_dist.log_prob(actions[rows])
        after[..., rows, :] = states[..., replicas, :] = _stacked(state)
    internals.last_lstm_states = named(states)
    if is_mixed:
        before *= 1 - starts[:, None]

    def values_after(numbers: list[int], rows: list[int], new_episodes: np.ndarray) -> np.ndarray:
        if not rows:
            return np.zeros(0, np.float32)
        observations, state = tensor(take(seen.last_observations, numbers)), named(after[..., rows, :]).vf
        return policy.predict_values(observations, state, tensor(new_episodes).float()).flatten().cpu().numpy()

    steps, ends = rollout.steps, rollout.truncations
    return Assessment(
        *(rollout.by_step(part.cpu().numpy()) for part in (values, log_probs)),
        last_values=values_after(rollout.lasts, list(range(steps - 1, len(seen), steps)), rollout.dones[-1]),
        truncation_values=values_after(
            [end.number for end in ends], [end.column * steps + end.step for end in ends], np.zeros(len(ends))
        ),
        lstm_states=[*(named(before[..., step::steps, :]) for step in range(steps)), named(states)],
    )


def _stacked(states: Any) -> torch.Tensor:
    return torch.stack([*states.pi, *states.vf]).unflatten(0, (2, 2))
