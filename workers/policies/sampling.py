"""SB3's distributions, sampled as a function of noise that the caller brings."""

from typing import Any

import torch
from stable_baselines3.common import distributions as kinds

from ..acting.actor import Noise
from ..internals.sb3_internals import noise_features
from ..libraries import extends_contrib, is_stock


def noise_for(distribution: Any, sde_sample_freq: int) -> Noise | None:
    """The noise that `sample` takes for this distribution, or None if it cannot sample that."""
    if not is_stock(type(distribution).sample):
        return None
    if choices := _choices(distribution):
        return Noise("gumbel", (sum(choice.logits.shape[1] for choice in choices),))
    if isinstance(distribution, kinds.BernoulliDistribution):
        return Noise("logistic", (distribution.action_dims,))
    if isinstance(distribution, kinds.StateDependentNoiseDistribution):
        shape = (distribution.latent_sde_dim or 0, distribution.action_dim)
        return Noise(shape=shape, hold=sde_sample_freq if sde_sample_freq > 0 else None)
    if isinstance(distribution, kinds.DiagGaussianDistribution):
        return Noise(shape=(distribution.action_dim,))
    return None


def sample(distribution: Any, log_std: Any, noise: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The actions, and their readings as a `Probe` has them."""
    if choices := _choices(distribution):
        if len(choices) == 1:
            return (choices[0].logits + noise).argmax(1), choices[0].logits
        logits = torch.cat([choice.logits for choice in choices], 1)
        shares = (logits + noise).split([choice.logits.shape[1] for choice in choices], 1)
        return torch.stack([share.argmax(1) for share in shares], 1), logits
    inner = distribution.distribution
    if isinstance(distribution, kinds.BernoulliDistribution):
        return inner.logits + noise > 0, inner.logits
    if isinstance(distribution, kinds.StateDependentNoiseDistribution):
        features, weights = noise_features(distribution).unsqueeze(1), distribution.get_std(log_std) * noise
        actions = inner.mean + torch.bmm(features, weights).squeeze(1)
        return actions.tanh() if distribution.bijector else actions, actions
    actions = inner.mean + inner.stddev * noise
    return actions.tanh() if isinstance(distribution, kinds.SquashedDiagGaussianDistribution) else actions, actions


def _choices(distribution: Any) -> list[Any]:
    """The categorical distributions that it consists of, if it does."""
    cls = type(distribution)
    if issubclass(cls, kinds.CategoricalDistribution) or extends_contrib(cls, "MaskableCategoricalDistribution"):
        return [distribution.distribution]
    if issubclass(cls, kinds.MultiCategoricalDistribution):
        return distribution.distribution
    return distribution.distributions if extends_contrib(cls, "MaskableMultiCategoricalDistribution") else []
