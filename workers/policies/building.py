"""Building a second policy like the learner's."""

import contextlib
import functools
import io
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import cloudpickle
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ..libraries import extends_contrib, is_stock
from ..randomness import seeded_globally
from .network_state import note_as_built


class PolicyBuilder(NamedTuple):
    """A recipe for a CPU policy. It has the learner's seed, so that what the constructor draws is the same."""

    construct: Callable[[], Any]
    seed: int

    @classmethod
    def like(cls, model: BaseAlgorithm) -> Self:
        if not is_stock(type(model)):
            # A subclass may build its policy in any way, so that is copied whole where it can be.
            with contextlib.suppress(Exception):
                torch.save(model.policy, file := io.BytesIO(), pickle_module=cloudpickle)
                return cls(functools.partial(_unpickled, file.getvalue()), model.seed or 0)
        keywords = dict(model.policy_kwargs)
        if isinstance(model, OnPolicyAlgorithm) and not extends_contrib(type(model), "MaskablePPO"):
            keywords["use_sde"] = model.use_sde
        # It will not learn, so any function does as its schedule.
        construct = functools.partial(model.policy_class, model.observation_space, model.action_space, abs, **keywords)
        return cls(construct, model.seed or 0)

    def __call__(self) -> Any:
        with seeded_globally(self.seed):
            policy = self.construct()
        note_as_built(policy)
        policy.set_training_mode(False)
        return policy.requires_grad_(False)


def _unpickled(pickled: bytes) -> Any:
    """From this very process, or from its learner."""
    return torch.load(io.BytesIO(pickled), "cpu", weights_only=False)
