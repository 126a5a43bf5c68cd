"""The values and log-probabilities of a rollout, which the learner computes in bulk so that workers need not."""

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
from .rollout import Rollout
from .tracing import Tracer

# Observation values per forward pass: large enough to be fast, small enough to stay in the cache.
CHUNK_VALUES = 2**21
CHUNK_ROWS = 2048


class Assessment(NamedTuple):
    """What an on-policy buffer holds beside the steps themselves."""

    # By step and replica.
    values: np.ndarray
    log_probs: np.ndarray
    # Of what follows each replica's last step, and each of the rollout's `truncations()`.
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
    following = take(seen.last_observations, [*rollout.lasts, *(end.number for end in rollout.truncations())])
    count = steps + count_rows(following)
    # Chunks of one size for the whole run, so that one recording serves them all.
    usual_count, row_values = steps + 2 * rollout.replicas, sum(part[0].size for part in by_key(following).values())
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
    of_steps, last_values = values[:steps], values[steps : steps + rollout.replicas]
    truncation_values = values[steps + rollout.replicas : count]
    return Assessment(rollout.by_step(of_steps), rollout.by_step(log_probs[:steps]), last_values, truncation_values, [])


@torch.no_grad()
def assess_recurrent(model: OnPolicyAlgorithm, rollout: Rollout) -> Assessment:
    """Step by step. The actor's LSTM goes on from the state that the workers had, and the critic's from our own."""
    policy: Any = model.policy
    internals = AlgorithmInternals(model)

    def tensor(observations: Batch) -> Any:
        return obs_as_tensor(observations, model.device)

    starts = tensor(np.vstack([rollout.starts, rollout.dones]).astype(np.float32))
    theirs, ours = lstm_state(tensor(rollout.raw.first_states[rollout.firsts]), policy), internals.last_lstm_states
    # Before an episode's start SB3 stores the old episode's last state, which nothing reads.
    of_actor = tuple(torch.where(starts[0, :, None] > 0, *pair) for pair in zip(ours.pi, theirs, strict=True))
    states, values, log_probs = [ours._replace(pi=of_actor)], [], []
    for step in range(rollout.steps):
        observations = tensor(take(rollout.seen_timeline, step))
        _, value, _, state = policy(observations, states[-1], starts[step], deterministic=True)
        actions = tensor(rollout.actions[step]).float().reshape(rollout.replicas, -1)
        # `forward` has just given the policy's distribution its parameters.
        log_probs.append(policy.action_dist.log_prob(actions if model.action_space.shape else actions[:, 0]))
        values.append(value.flatten())
        states.append(state)
    internals.last_lstm_states = states[-1]

    last_values = policy.predict_values(tensor(take(rollout.seen_timeline, -1)), states[-1].vf, starts[-1])
    truncation_values = torch.zeros(0)
    if ends := rollout.truncations():
        of_critic = tuple(
            torch.stack([states[end.step + 1].vf[part][:, end.segment.stream] for end in ends], 1) for part in range(2)
        )
        observations = tensor(take(rollout.seen.last_observations, [end.number for end in ends]))
        truncation_values = policy.predict_values(observations, of_critic, starts.new_zeros(len(ends)))
    results = torch.stack(values), torch.stack(log_probs), last_values.flatten(), truncation_values.flatten()
    return Assessment(*(result.cpu().numpy() for result in results), lstm_states=states)
