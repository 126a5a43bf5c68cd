"""An SB3 policy as the step that an actor runs. No network is written here: these call SB3's own."""

import copy
import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch.overrides import TorchFunctionMode

from ...envs.adapters.masks import MaskLayout
from ..acting.actor import Actor, Weights
from ..batches import Batch, each, take
from ..internals.sb3_internals import likeliest_actions
from ..internals.torch_internals import unvalidated_distributions
from ..libraries import extends_contrib
from .network_state import restore_state
from .preprocessing import ObservationPreprocessor
from .sampling import sample


def is_masked(policy: Any) -> bool:
    return extends_contrib(type(policy), "MaskableActorCriticPolicy")


def is_recurrent(policy: Any) -> bool:
    return extends_contrib(type(policy), "RecurrentActorCriticPolicy")


class ActionDistribution(NamedTuple):
    """SB3's distribution of a stochastic policy's actions, and the recurrent state that follows."""

    distribution: Any
    log_std: Any
    state: torch.Tensor
    values: torch.Tensor | None = None


class StepOutput(NamedTuple):
    """What the policy step gives for a batch."""

    actions: torch.Tensor
    state: torch.Tensor
    # As a `Probe` has them.
    readings: torch.Tensor
    # For a stochastic policy.
    found: ActionDistribution | None = None


@dataclass
class TorchPolicy:
    """A policy as a pure function of raw observations. It is pickled unbuilt, and called to build it."""

    preprocess: ObservationPreprocessor
    moments: dict[str, Any]
    build: Any = None
    policy: Any = None
    with_log_probs: bool = False
    with_values: bool = False

    def __call__(self) -> Self:
        return self.around(self.build())

    def around(self, policy: Any) -> Self:
        moments = {name: torch.as_tensor(value).clone() for name, value in self.moments.items()}
        return dataclasses.replace(self, moments=moments, policy=policy)

    def mask_width(self) -> int:
        return MaskLayout(self.policy.action_space).width if is_masked(self.policy) else 0

    def state_width(self) -> int:
        """A row's state is the hidden and the cell state of each layer of the actor's LSTM."""
        return 2 * math.prod(self.policy.lstm_hidden_state_shape) if is_recurrent(self.policy) else 0

    @torch.no_grad()
    def step(self, observations: Batch, mask: torch.Tensor, state: torch.Tensor, noise: torch.Tensor) -> StepOutput:
        seen = self.see(observations)
        if found := self.distribution(seen, mask, state.to(self.policy.device)):
            actions, readings = sample(found.distribution, found.log_std, noise.to(self.policy.device))
            return StepOutput(actions, found.state, readings, found)
        with _Choices() as choices:
            actions = likeliest_actions(self.policy, seen)
        return StepOutput(actions, state, choices.readings(actions, self.policy.action_space))

    def see(self, observations: Batch) -> Batch:
        return each(lambda part: part.to(self.policy.device), self.preprocess(observations, self.moments))

    @unvalidated_distributions()
    def distribution(self, seen: Batch, mask: torch.Tensor, state: torch.Tensor) -> ActionDistribution | None:
        """None for a policy that is not stochastic."""
        policy = self.policy
        log_std, actor = getattr(policy, "log_std", None), getattr(policy, "actor", None)
        if is_masked(policy):
            return ActionDistribution(policy.get_distribution(seen, mask), log_std, state)
        if is_recurrent(policy):
            # The actor has zeroed the state of each row whose episode starts.
            no_starts = torch.zeros(len(state), device=state.device)
            distribution, after = policy.get_distribution(seen, lstm_state(state, policy), no_starts)
            return ActionDistribution(distribution, log_std, torch.stack(after).permute(2, 0, 1, 3).flatten(1))
        if self.with_values:
            # `forward` gives the policy's distribution its parameters.
            _, values, _ = policy(seen, deterministic=True)
            return ActionDistribution(policy.action_dist, log_std, state, values.flatten())
        if isinstance(policy, ActorCriticPolicy):
            return ActionDistribution(policy.get_distribution(seen), log_std, state)
        if actor and hasattr(actor, "get_action_dist_params"):
            mean, log_std, extras = actor.get_action_dist_params(seen)
            return ActionDistribution(actor.action_dist.proba_distribution(mean, log_std, **extras), log_std, state)
        return None

    def fill(self, block: dict[str, torch.Tensor]) -> torch.Tensor:
        """The step, from and into the buffers of an actor's block. Returns the readings."""
        observed = {name.removeprefix("observation/"): part for name, part in block.items() if "/" in name}
        output = self.step(observed.get("", observed), block["mask"], block["state"], block["noise"])
        block["actions"].copy_(output.actions.reshape(block["actions"].shape))
        if block["state"].numel():
            block["next_state"].copy_(output.state)
        if self.with_log_probs and output.found:
            block["log_probs"].copy_(self._log_probs(output.found.distribution, block["actions"]))
        if output.found and output.found.values is not None:
            block["values"].copy_(output.found.values)
        return output.readings

    @torch.no_grad()
    @unvalidated_distributions()
    def _log_probs(self, distribution: Any, actions: torch.Tensor) -> torch.Tensor:
        """Of the actions as they are stored, which is how an update will see them."""
        is_choice = isinstance(self.policy.action_space, spaces.Discrete | spaces.MultiDiscrete)
        return distribution.log_prob(actions.long() if is_choice else actions.float().reshape(len(actions), -1))

    def load(self, names: list[str], weights: Weights) -> None:
        self.moments = {name: torch.tensor(value) for name, value in zip(names, weights.arrays, strict=True)}
        restore_state(self.policy, weights.state)

    def act(self, actor: Actor, rows: Collection[int]) -> None:
        size = actor.plan.block
        for block in {row // size for row in rows}:
            self.fill(each(torch.from_numpy, actor.block(block * size)))

    def read(self, actor: Actor) -> np.ndarray:
        return np.array(self.fill(each(torch.from_numpy, actor.block(0))).cpu().numpy(), np.float32)


@dataclass
class PredictingPolicy(TorchPolicy):
    """A policy that acts in its own way, through its `predict`. It gives only its most likely actions."""

    # For an algorithm that has a `predict` of its own: a copy of the model, without its env, buffers and networks.
    algorithm: Any = None
    # By row. The actor's state only says whether there is one, since it may be of any type.
    states: dict[int, Any] = dataclasses.field(default_factory=dict, init=False)

    def around(self, policy: Any) -> Self:
        built = super().around(policy)
        if self.algorithm:
            built.algorithm = copy.copy(self.algorithm)
            # An algorithm has its policy's networks under their own names too.
            vars(built.algorithm).update(policy.named_children(), policy=policy, device=policy.device)
        return built

    def state_width(self) -> int:
        return 1

    def act(self, actor: Actor, rows: Collection[int]) -> None:
        for row in rows:
            one = slice(row, row + 1)
            seen = each(torch.Tensor.numpy, self.preprocess(take(actor.observations, one), self.moments))
            starts = actor.states[row] == 0
            masks = {"action_masks": actor.masks[one]} if actor.plan.mask_width else {}
            state = None if starts else self.states[row]
            actions, self.states[row] = (self.algorithm or self.policy).predict(
                seen, state, starts, deterministic=True, **masks
            )
            actor.actions[row], actor.next_states[row] = actions[0], 1

    def read(self, actor: Actor) -> np.ndarray:
        assert actor.plan.block == 1
        actor.states[0] = 0
        with _Choices() as choices:
            self.act(actor, (0,))
        readings = choices.readings(torch.from_numpy(actor.actions[:1]), self.policy.action_space)
        return np.array(readings.cpu().numpy(), np.float32)


def lstm_state(state: torch.Tensor, policy: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of an actor's state, as the hidden and the cell state that torch's LSTM takes."""
    layers, _, size = policy.lstm_hidden_state_shape
    hidden, cell = state.reshape(len(state), 2, layers, size).permute(1, 2, 0, 3).contiguous()
    return hidden, cell


class _Choices(TorchFunctionMode):
    """The values that `argmax` is taken of within it. A policy that returns only its choice shows them no other way."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.argmax, torch.Tensor.argmax) and args:
            self.values.append(args[0])
        return func(*args, **(kwargs or {}))

    def readings(self, actions: torch.Tensor, space: spaces.Space) -> torch.Tensor:
        rows, count = len(actions), actions[0].numel()
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and len(self.values) >= count:
            return torch.cat([values.reshape(rows, -1) for values in self.values[-count:]], 1)
        return actions.reshape(rows, -1)
