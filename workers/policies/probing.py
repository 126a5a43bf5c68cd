"""Running the learner's own policy on real observations, to learn how it acts and what an actor must compute."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy

from ..acting.actor import Actor, ActorPlan, Noise
from ..acting.probe import Probe
from ..batches import Batch, count_rows, each, join, take
from ..internals.sb3_internals import AlgorithmInternals, likeliest_actions
from ..internals.torch_internals import unvalidated_distributions
from ..libraries import is_stock
from ..randomness import seeded_globally
from .building import PolicyBuilder
from .network_state import preserved
from .preprocessing import ObservationPreprocessor, moments_of
from .sampling import noise_for
from .steps import ActionDistribution, PredictingPolicy, TorchPolicy, is_masked, is_recurrent, lstm_state

SAMPLE_ROWS = 8


class ActingStyle(NamedTuple):
    """What actors are wanted for. The last two are as in `ActorPlan`."""

    # How many rows are computed at once.
    rows: int = 1
    # Whether the actors sample, as in training.
    explores: bool = False
    with_log_probs: bool = False
    gathers: bool = False


class RecentObservations:
    """A few of the newest real observations, as the env gives them."""

    def __init__(self, observations: Batch) -> None:
        self._kept, self._newest = each(np.array, take(observations, slice(SAMPLE_ROWS))), None

    def add(self, observations: Batch) -> None:
        self._newest = observations

    def rows(self) -> Batch:
        if self._newest is not None:
            self._kept, self._newest = take(join([self._newest, self._kept]), slice(SAMPLE_ROWS)), None
        return self._kept


def has_only_stock_layers(policy: torch.nn.Module) -> bool:
    """If so, only the numbers in its parameters and buffers change, unless other code changes it."""
    return all(is_stock(type(layer)) for layer in policy.modules())


def plan_for(model: BaseAlgorithm, observations: Batch, style: ActingStyle, predicts: bool) -> ActorPlan:
    """The plan of an actor that runs a copy of the model's policy in torch, through `predict` if it `predicts`."""
    step, noise = _step_of(model, predicts), Noise()
    with_values = style.explores and _shares_convolutions(model.policy)
    outputs = {"with_log_probs": style.with_log_probs or with_values, "with_values": with_values}
    unbuilt = dataclasses.replace(_unbuilt(model, predicts), build=PolicyBuilder.like(model), **outputs)
    if not predicts and (found := _distribution(step, observations)):
        noise = noise_for(found.distribution, model.sde_sample_freq) or noise
    return ActorPlan(
        unbuilt,
        list(unbuilt.moments),
        style.rows,
        unbuilt.preprocess.space,
        model.action_space,
        noise,
        squashed=not predicts and model.policy.squash_output,
        mask_width=step.mask_width(),
        state_width=step.state_width(),
        gathers=style.gathers,
        **outputs,
    )


def probe_of(model: BaseAlgorithm, plan: ActorPlan, observations: Batch, drawn: Any = None) -> Probe:
    """What the learner's own policy makes of the observations, in whole blocks. `drawn` is the noise to use."""
    count = count_rows(observations)
    rows = np.arange(-(-count // plan.block) * plan.block) % count
    drawn = np.random.default_rng(0).normal(size=(len(rows), *plan.noise.shape)) if drawn is None else drawn
    tolerance = 1e-3 if model.device.type == "cpu" else 2e-2
    probe = Probe(take(observations, rows), drawn.astype(np.float32), np.empty(0), tolerance)
    step = _step_of(model, isinstance(plan.model, PredictingPolicy))
    actor = Actor(dataclasses.replace(plan, model=lambda: step), plan.block)
    with _leaving_no_trace(model.policy):
        return probe._replace(readings=actor.read(probe))


def is_scored_by_predict(model: BaseAlgorithm, observations: Batch) -> bool:
    """Whether only `predict`, which SB3 evaluates with, gives the model's most likely actions."""
    return not is_stock(type(model).predict) or bool(own_way_of_acting(model, observations))


def own_way_of_acting(model: BaseAlgorithm, observations: Batch) -> str | None:
    """How the policy acts otherwise than the policy step would, if it does.

    SB3 acts through `forward` and `predict`. A user's policy may override those, and not the methods that they call.
    """
    policy: Any = model.policy
    if has_only_stock_layers(policy):
        return None
    step, name = _step_of(model, predicts=False), type(policy).__name__
    seen = step.see(observations)
    with _leaving_no_trace(policy):
        found = _distribution(step, observations)
        if found and not noise_for(found.distribution, model.sde_sample_freq):
            return f"{name} samples from a {type(found.distribution).__name__}"
        ours = found.distribution.get_actions(deterministic=True) if found else likeliest_actions(policy, seen)
        log_probs = found and found.distribution.log_prob(ours)
    if log_probs is not None and (isinstance(policy, ActorCriticPolicy) or is_masked(policy)):
        with _leaving_no_trace(policy):
            actions, _, theirs, *_ = policy(seen, *_episode_start(step, len(ours)), deterministic=True)
        if not _agree(np.append(ours.cpu(), log_probs.cpu()), np.append(actions.cpu(), theirs.cpu())):
            return f"{name}.forward gives other actions than its distribution"
    if not found and _explores_by_itself(policy, seen):
        return f"{name}.predict explores by itself"
    with _leaving_no_trace(policy):
        predicted, _ = policy.predict(each(lambda part: part.cpu().numpy(), seen), deterministic=True)
    sent, space = ours.cpu().numpy().reshape(predicted.shape), policy.action_space
    if isinstance(space, spaces.Box):
        sent = policy.unscale_action(sent) if policy.squash_output else sent.clip(space.low, space.high)
    return None if _agree(sent, predicted) else f"{name}.predict gives other actions than its network"


def _shares_convolutions(policy: Any) -> bool:
    """Whether it is a stock actor and critic on top of one CNN. The learner is then spared a pass through that."""
    if not (isinstance(policy, ActorCriticPolicy) and is_stock(type(policy))) or is_recurrent(policy):
        return False
    has_convolutions = any(parameter.dim() > 2 for parameter in policy.features_extractor.parameters())
    return has_convolutions and policy.share_features_extractor and has_only_stock_layers(policy)


def _step_of(model: BaseAlgorithm, predicts: bool) -> TorchPolicy:
    """Around the learner's own policy."""
    return _unbuilt(model, predicts).around(model.policy)


def _unbuilt(model: BaseAlgorithm, predicts: bool) -> TorchPolicy:
    parts = ObservationPreprocessor(model), moments_of(model)
    if not predicts:
        return TorchPolicy(*parts)
    if is_stock(type(model).predict):
        return PredictingPolicy(*parts)
    algorithm, left_out = type(model).__new__(type(model)), AlgorithmInternals(model).unpickled_names()
    vars(algorithm).update((name, value) for name, value in vars(model).items() if name not in left_out)
    return PredictingPolicy(*parts, algorithm=algorithm)


def _explores_by_itself(policy: Any, seen: Batch) -> bool:
    """A policy without a distribution is taken to act the same whether or not it is told to be deterministic."""
    observations, actions = each(lambda part: part.cpu().numpy().repeat(4, 0), seen), []
    for deterministic in (True, False):
        with _leaving_no_trace(policy):
            actions.append(policy.predict(observations, deterministic=deterministic)[0])
    return not _agree(*actions)


def _distribution(step: TorchPolicy, observations: Batch) -> ActionDistribution | None:
    """At the start of an episode, with every action legal."""
    rows, device = count_rows(observations), step.policy.device
    mask, state = torch.ones(rows, step.mask_width(), dtype=torch.bool), torch.zeros(rows, step.state_width())
    with _leaving_no_trace(step.policy):
        return step.distribution(step.see(observations), mask, state.to(device))


def _episode_start(step: TorchPolicy, rows: int) -> tuple[Any, ...]:
    """The further arguments of a recurrent policy's `forward`."""
    if not is_recurrent(step.policy):
        return ()
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    state = lstm_state(torch.zeros(rows, step.state_width(), device=step.policy.device), step.policy)
    return RNNStates(state, state), torch.zeros(rows, device=step.policy.device)


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return np.allclose(ours, theirs, rtol=1e-3, atol=1e-4, equal_nan=True)


@contextlib.contextmanager
def _leaving_no_trace(policy: Any) -> Iterator[None]:
    """For running the learner's own policy without changing its training."""
    was_training = policy.training
    policy.set_training_mode(False)
    try:
        keeping = contextlib.nullcontext() if has_only_stock_layers(policy) else preserved(policy)
        with torch.no_grad(), unvalidated_distributions(), seeded_globally(0), keeping:
            yield
    finally:
        policy.set_training_mode(was_training)
