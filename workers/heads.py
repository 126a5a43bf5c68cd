"""From an SB3 policy to the plan of an `Actor`. No network is written here: these call SB3's own."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import distributions as kinds
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from ..envs.errors import GymwireError
from .actors import Actor, ActorPlan, Noise
from .batches import Batch, allocate, by_key, each, setter, take
from .graphs.record import Untraceable, record, unvalidated_distributions

MAX_BLOCK = 32


class Diverged(GymwireError):
    def __str__(self) -> str:
        return "Training diverged: a loss or a weight is not finite. Lower algo.learning_rate, or set normalize=true."


def observation_statistics(normalizer: VecNormalize | None) -> dict[str, RunningMeanStd]:
    return by_key(normalizer.obs_rms) if normalizer and normalizer.norm_obs else {}


class Lens:
    """Turns an env's observations into what its policy sees, as SB3's VecEnv wrappers would."""

    def __init__(self, model: BaseAlgorithm) -> None:
        assert model.env
        self.space = model.env.unwrapped.observation_space
        raw, seen = (by_key(allocate(space, 0)) for space in (self.space, model.observation_space))
        self._transposed = {key for key in raw if raw[key].shape != seen[key].shape}
        normalizer = model.get_vec_normalize_env()
        self._clip, self._epsilon = (normalizer.clip_obs, normalizer.epsilon) if normalizer else (0, 0)

    def transpose(self, observations: Batch) -> Batch:
        """Channels first. For arrays or tensors with any leading axes."""
        turned = {
            key: part.swapaxes(-1, -3).swapaxes(-1, -2) if key in self._transposed else part
            for key, part in by_key(observations).items()
        }
        return turned.get("", turned)

    def __call__(self, observations: Batch, moments: dict[str, Any]) -> Batch:
        """Tensors, transposed and normalised with `moments`."""
        seen = by_key(self.transpose(each(torch.as_tensor, observations)))
        for key, part in seen.items():
            if f"mean/{key}" in moments:
                mean, variance = (torch.as_tensor(moments[f"{name}/{key}"]) for name in ("mean", "var"))
                seen[key] = ((part - mean) / (variance + self._epsilon).sqrt()).clamp(-self._clip, self._clip).float()
        return seen.get("", seen)


def moments_of(model: BaseAlgorithm) -> dict[str, np.ndarray]:
    statistics = observation_statistics(model.get_vec_normalize_env())
    return {f"{name}/{key}": getattr(running, name) for key, running in statistics.items() for name in ("mean", "var")}


def _tensor(policy: torch.nn.Module, name: str) -> torch.Tensor:
    """Looked up each time, since a network or a callback may assign a new one."""
    return operator.attrgetter(name)(policy)


@dataclass
class Head:
    """A CPU copy of a policy, as a function of raw observations and noise. It is pickled before it is built."""

    build_policy: functools.partial[Any]
    lens: Lens
    moments: dict[str, Any]

    def __call__(self) -> "Head":
        with torch.random.fork_rng(devices=[]):
            self.policy = self.build_policy()
        self.policy.set_training_mode(False)
        self.policy.requires_grad_(False)
        self.moments = {name: torch.tensor(value) for name, value in self.moments.items()}
        return self

    def load(self, weights: dict[str, np.ndarray]) -> None:
        for name, value in weights.items():
            self.tensor(name).copy_(torch.as_tensor(value))

    def tensor(self, name: str) -> torch.Tensor:
        return self.moments[name] if name in self.moments else _tensor(self.policy, name)

    def act(self, actor: Actor, rows: Iterable[int]) -> None:
        size = actor.plan.block
        for block in {row // size for row in rows}:
            self.fill({name: torch.from_numpy(array) for name, array in actor.block(block * size).items()})

    def fill(self, block: dict[str, torch.Tensor]) -> None:
        observed = {name.removeprefix("observation/"): part for name, part in block.items() if "/" in name}
        seen = self.lens(observed.get("", observed), self.moments)
        if found := self.distribution(seen):
            actions = _sample(*found, block["noise"])
        else:
            actions = self.policy._predict(seen, deterministic=True)
        block["actions"].copy_(actions.reshape(block["actions"].shape))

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


class Predictor(Head):
    """For algorithms that are not built in: the policy's own `predict`, with a recurrent state for each row."""

    def __call__(self) -> "Head":
        self.states: dict[int, Any] = {}
        return super().__call__()

    def act(self, actor: Actor, rows: Iterable[int]) -> None:
        for row in rows:
            seen = each(torch.Tensor.numpy, self.lens(take(actor.observations, slice(row, row + 1)), self.moments))
            state = None if actor.starts[row] else self.states[row]
            actions, self.states[row] = self.policy.predict(
                seen, state, actor.starts[row : row + 1], deterministic=True
            )
            actor.actions[row], actor.starts[row] = actions[0], False


def _sample(kind: Any, log_std: Any, noise: torch.Tensor) -> torch.Tensor:
    """A sample of an SB3 distribution, as a function of the noise that `_noise_for` describes."""
    inner = kind.distribution
    if isinstance(kind, kinds.CategoricalDistribution):
        return (inner.logits + noise).argmax(1)
    if isinstance(kind, kinds.MultiCategoricalDistribution):
        shares = noise.split([int(size) for size in kind.action_dims], 1)
        return torch.stack([(part.logits + share).argmax(1) for part, share in zip(inner, shares, strict=True)], 1)
    if isinstance(kind, kinds.BernoulliDistribution):
        return inner.logits + noise > 0
    if isinstance(kind, kinds.StateDependentNoiseDistribution):
        actions = inner.mean + torch.bmm(kind._latent_sde.unsqueeze(1), kind.get_std(log_std) * noise).squeeze(1)
        return actions.tanh() if kind.bijector else actions
    actions = inner.mean + inner.stddev * noise
    return actions.tanh() if isinstance(kind, kinds.SquashedDiagGaussianDistribution) else actions


def _noise_for(kind: Any, sde_sample_freq: int) -> Noise:
    if isinstance(kind, kinds.CategoricalDistribution):
        return Noise("gumbel", (kind.action_dim,))
    if isinstance(kind, kinds.MultiCategoricalDistribution):
        return Noise("gumbel", (int(sum(kind.action_dims)),))
    if isinstance(kind, kinds.BernoulliDistribution):
        return Noise("logistic", (kind.action_dims,))
    if isinstance(kind, kinds.StateDependentNoiseDistribution):
        shape = (kind.latent_sde_dim or 0, kind.action_dim)
        return Noise(shape=shape, hold=sde_sample_freq if sde_sample_freq > 0 else None)
    if isinstance(kind, kinds.DiagGaussianDistribution):
        return Noise(shape=(kind.action_dim,))
    raise GymwireError(
        f"Workers cannot sample a {type(kind).__name__}. Name a subclass of the algorithm to run it in lock-step."
    )


class Publisher:
    """The learner's side of the actors: their `plan`, and the current `weights()` to go with it."""

    def __init__(self, model: BaseAlgorithm, rows: int, built_in: bool) -> None:
        self._model = model
        self.lens = Lens(model)
        keywords = {
            **model.policy_kwargs,
            **({"use_sde": model.use_sde} if isinstance(model, OnPolicyAlgorithm) else {}),
        }
        build = functools.partial(model.policy_class, model.observation_space, model.action_space, abs, **keywords)
        unbuilt = functools.partial(Head if built_in else Predictor, build, self.lens, moments_of(model))
        names = [*dict([*model.policy.named_parameters(), *model.policy.named_buffers()]), *moments_of(model)]
        squashed = built_in and model.policy.squash_output
        self.plan = ActorPlan(
            unbuilt(), names, min(rows, MAX_BLOCK), self.lens.space, model.action_space, Noise(), squashed
        )
        self.path = "torch"
        if built_in:
            self._trace(unbuilt()())

    def weights(self) -> list[np.ndarray]:
        moments = moments_of(self._model)
        weights = [
            moments[name] if name in moments else _tensor(self._model.policy, name).detach().cpu().numpy()
            for name in self.plan.weight_names
        ]
        # NaN in an action could reach a real device.
        if any(np.isnan(part).any() for part in weights):
            raise Diverged
        return weights

    def _trace(self, head: Head) -> None:
        plan = self.plan
        head.load(dict(zip(plan.weight_names, self.weights(), strict=True)))
        if found := head.distribution(self.lens(allocate(plan.observation_space, plan.block), head.moments)):
            plan.noise = _noise_for(found[0], self._model.sde_sample_freq)
        sample = Actor(dataclasses.replace(plan, model=lambda: head), plan.block)
        block = {name: torch.from_numpy(array) for name, array in sample.block(0).items()}
        space, rng = copy.deepcopy(plan.observation_space), np.random.default_rng(0)
        space.seed(0)
        trial = [space.sample() for _ in range(plan.block)], rng.normal(size=sample.noise.shape)

        def vary() -> None:
            for row, observation in enumerate(trial[0]):
                setter(sample.observations)(row, observation)
            sample.noise[:] = trial[1]

        named = {name: head.tensor(name) for name in plan.weight_names} | block
        try:
            graph = record(lambda: head.fill(block), vary, [block["actions"]], named, head.policy)
        except Untraceable as reason:
            self.path = f"torch (the policy cannot be traced: {reason})"
        else:
            plan.model, plan.weight_names = graph, [name for name in plan.weight_names if name in graph.named]
            self.path = "traced"
