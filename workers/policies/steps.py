"""An SB3 policy as a function of raw observations and noise. No network is written here: these call SB3's own."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions as kinds
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from torch.overrides import TorchFunctionMode

from ...envs.errors import GymwireError
from ..acting.actor import Actor, Noise, Weights
from ..batches import Batch, each, take
from ..graphs.record import unvalidated_distributions
from ..randomness import seeded_globally
from .network_state import note_as_built, preserved, restore_state
from .preprocessing import ObservationPreprocessor, moments_of

_LOCK_STEP_ADVICE = "A subclass of the algorithm would run in lock-step, and act as SB3 does."


class Diverged(GymwireError):
    def __str__(self) -> str:
        return "Training diverged: a loss or a weight is not finite. Lower algo.learning_rate, or set normalize=true."


def is_stock(policy: torch.nn.Module) -> bool:
    """Whether it has no layer of the user's, so that only the numbers in its parameters and buffers change."""
    return all(type(layer).__module__.partition(".")[0] in ("torch", "stable_baselines3") for layer in policy.modules())


class PolicyBuilder(NamedTuple):
    """Builds a CPU policy from the learner's seed, so that whatever its constructor draws comes out the same."""

    construct: Callable[[], Any]
    seed: int

    def __call__(self) -> Any:
        with seeded_globally(self.seed):
            policy = self.construct()
        note_as_built(policy)
        policy.set_training_mode(False)
        return policy.requires_grad_(False)


class _Choices(TorchFunctionMode):
    """Notes what `argmax` is taken of, which for a policy that only returns its choice is the one way to see them."""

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


@dataclass
class TorchPolicy:
    """A policy, from raw observations and noise to actions. It is pickled unbuilt, and called to build it."""

    build: Any
    lens: ObservationPreprocessor
    moments: dict[str, Any]
    policy: Any = None
    # A recurrent policy's, by row.
    states: dict[int, Any] = dataclasses.field(default_factory=dict)

    def __call__(self) -> Self:
        return self.around(self.build())

    def around(self, policy: Any) -> Self:
        moments = {name: torch.tensor(value) for name, value in self.moments.items()}
        return dataclasses.replace(self, moments=moments, policy=policy, states={})

    def load(self, names: list[str], weights: Weights) -> None:
        self.moments = {name: torch.tensor(value) for name, value in zip(names, weights.arrays, strict=True)}
        restore_state(self.policy, weights.state)

    def act(self, actor: Actor, rows: Iterable[int]) -> None:
        size = actor.plan.block
        for block in {row // size for row in rows}:
            self.fill({name: torch.from_numpy(array) for name, array in actor.block(block * size).items()})

    def read(self, actor: Actor) -> np.ndarray:
        readings = self.fill({name: torch.from_numpy(array) for name, array in actor.block(0).items()})
        return np.array(readings.cpu().numpy(), np.float32)

    @torch.no_grad()
    def fill(self, block: dict[str, torch.Tensor]) -> torch.Tensor:
        """Write a block's actions. Returns its readings, as a `Probe` has them."""
        observed = {name.removeprefix("observation/"): part for name, part in block.items() if "/" in name}
        seen = self.see(observed.get("", observed))
        if found := self.distribution(seen):
            actions, readings = _sample(*found, block["noise"].to(self.policy.device))
        else:
            with _Choices() as choices:
                actions = self.policy._predict(seen, deterministic=True)
            readings = choices.readings(actions, self.policy.action_space)
        block["actions"].copy_(actions.reshape(block["actions"].shape))
        return readings

    def see(self, observations: Batch) -> Batch:
        return each(lambda part: part.to(self.policy.device), self.lens(observations, self.moments))

    @unvalidated_distributions()
    def distribution(self, seen: Batch) -> tuple[Any, Any] | None:
        """The distribution of actions and its log_std, if the policy is a stochastic one."""
        if isinstance(self.policy, ActorCriticPolicy):
            return self.policy.get_distribution(seen), getattr(self.policy, "log_std", None)
        actor: Any = getattr(self.policy, "actor", None)
        if hasattr(actor, "get_action_dist_params"):
            mean, log_std, extras = actor.get_action_dist_params(seen)
            return actor.action_dist.proba_distribution(mean, log_std, **extras), log_std
        return None

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """For running the learner's own policy without leaving a trace in its training."""
        was_training = self.policy.training
        self.policy.set_training_mode(False)
        try:
            keeping = contextlib.nullcontext() if is_stock(self.policy) else preserved(self.policy)
            with torch.no_grad(), unvalidated_distributions(), seeded_globally(0), keeping:
                yield
        finally:
            self.policy.set_training_mode(was_training)

    def refuse_other_ways_of_acting(self, observations: Batch) -> None:
        """SB3 acts through `forward` and `predict`. A user's policy may override them and not what they call."""
        policy, seen = self.policy, self.see(observations)
        with self.evaluating():
            found = self.distribution(seen)
            ours = found[0].get_actions(deterministic=True) if found else policy._predict(seen, deterministic=True)
            log_probs = found[0].log_prob(ours) if found and isinstance(policy, ActorCriticPolicy) else None
        results: dict[str, tuple[Any, Any]] = {}
        if log_probs is not None:
            with self.evaluating():
                actions, _, theirs = policy(seen, deterministic=True)
            results["forward"] = np.append(ours.cpu(), log_probs.cpu()), np.append(actions.cpu(), theirs.cpu())
        with self.evaluating():
            predicted, _ = policy.predict(each(lambda part: part.cpu().numpy(), seen), deterministic=True)
        sent, space = ours.cpu().numpy().reshape(predicted.shape), policy.action_space
        if isinstance(space, spaces.Box):
            sent = policy.unscale_action(sent) if policy.squash_output else sent.clip(space.low, space.high)
        results["predict"] = sent, predicted
        for name, pair in results.items():
            if not np.allclose(*pair, rtol=1e-3, atol=1e-4, equal_nan=True):
                raise GymwireError(
                    f"{type(policy).__name__}.{name} gives other actions than the methods that the workers act "
                    "through, which are get_distribution, get_action_dist_params or _predict. Make them agree. "
                    f"{_LOCK_STEP_ADVICE}"
                )


class Predictor(TorchPolicy):
    """For algorithms that are not built in: the policy's own `predict`, with a recurrent state for each row."""

    def act(self, actor: Actor, rows: Iterable[int]) -> None:
        for row in rows:
            seen = each(torch.Tensor.numpy, self.lens(take(actor.observations, slice(row, row + 1)), self.moments))
            state = None if actor.starts[row] else self.states[row]
            actions, self.states[row] = self.policy.predict(
                seen, state, actor.starts[row : row + 1], deterministic=True
            )
            actor.actions[row], actor.starts[row] = actions[0], False

    def read(self, actor: Actor) -> np.ndarray:
        assert actor.plan.block == 1
        with _Choices() as choices:
            self.act(actor, (0,))
        readings = choices.readings(torch.from_numpy(actor.actions[:1]), self.policy.action_space)
        return np.array(readings.cpu().numpy(), np.float32)

    def refuse_other_ways_of_acting(self, observations: Batch) -> None:
        """It has no other."""


def _sample(kind: Any, log_std: Any, noise: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A sample of an SB3 distribution, as a function of the noise that `noise_for` describes, and its readings."""
    inner = kind.distribution
    if isinstance(kind, kinds.CategoricalDistribution):
        return (inner.logits + noise).argmax(1), inner.logits
    if isinstance(kind, kinds.MultiCategoricalDistribution):
        logits = torch.cat([part.logits for part in inner], 1)
        shares = (logits + noise).split([int(size) for size in kind.action_dims], 1)
        return torch.stack([share.argmax(1) for share in shares], 1), logits
    if isinstance(kind, kinds.BernoulliDistribution):
        return inner.logits + noise > 0, inner.logits
    if isinstance(kind, kinds.StateDependentNoiseDistribution):
        actions = inner.mean + torch.bmm(kind._latent_sde.unsqueeze(1), kind.get_std(log_std) * noise).squeeze(1)
        return actions.tanh() if kind.bijector else actions, actions
    actions = inner.mean + inner.stddev * noise
    return actions.tanh() if isinstance(kind, kinds.SquashedDiagGaussianDistribution) else actions, actions


def noise_for(model: BaseAlgorithm, observations: Batch) -> Noise:
    head = TorchPolicy(None, ObservationPreprocessor(model), moments_of(model)).around(model.policy)
    with head.evaluating():
        kind, _ = head.distribution(head.see(observations)) or (None, None)
    if kind is None:
        return Noise()
    if isinstance(kind, kinds.CategoricalDistribution):
        return Noise("gumbel", (kind.action_dim,))
    if isinstance(kind, kinds.MultiCategoricalDistribution):
        return Noise("gumbel", (int(sum(kind.action_dims)),))
    if isinstance(kind, kinds.BernoulliDistribution):
        return Noise("logistic", (kind.action_dims,))
    if isinstance(kind, kinds.StateDependentNoiseDistribution):
        shape = (kind.latent_sde_dim or 0, kind.action_dim)
        return Noise(shape=shape, hold=model.sde_sample_freq if model.sde_sample_freq > 0 else None)
    if isinstance(kind, kinds.DiagGaussianDistribution):
        return Noise(shape=(kind.action_dim,))
    raise GymwireError(f"Workers cannot sample a {type(kind).__name__}. {_LOCK_STEP_ADVICE}")
