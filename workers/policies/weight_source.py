"""Keeping the actors equal to the learner's policy, and proving it on real observations."""

import cmath
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from ...envs.errors import GymwireError
from ..acting.actor import ActorPlan, Weights
from ..acting.probe import Probe
from ..graphs.attributes import Attributes, Untraceable
from .network_state import as_array, state_of
from .preprocessing import ObservationPreprocessor, moments_of
from .probing import (
    ActingStyle,
    RecentObservations,
    has_only_stock_layers,
    is_scored_by_predict,
    own_way_of_acting,
    plan_for,
    probe_of,
)
from .recording import record_step
from .steps import TorchPolicy

# A recording costs as much as many fragments, so a policy that keeps being changed runs in torch.
MAX_RECORDINGS = 10
# Between two checks of the actors. Layers of the user's are checked by the steps too.
CHECK_EVERY_S, CHECK_EVERY_STEPS = 2, 512

# Gives the actors a plan, if it is a new one, and says whether they then agree with the probe.
Deploy = Callable[[ActorPlan, Weights, Probe], bool]


class Diverged(GymwireError):
    """A loss or a weight is not finite."""

    def __str__(self) -> str:
        return "Training diverged: a loss or a weight is not finite. Lower algo.learning_rate, or set normalize=true."


class WeightSource:
    """The learner's side of the actors. Whatever `weights()` returns is for actors that have been checked.

    An actor is a second policy, built from the same seed and given all the data of the learner's. It is a recording
    of that policy where one can be made, and the policy itself otherwise. `may_be_changed` says that code of the
    user's runs between two calls.
    """

    plan: ActorPlan
    # How the actors compute, and why.
    path: str

    def __init__(
        self,
        model: BaseAlgorithm,
        style: ActingStyle,
        recent: RecentObservations,
        deploy: Deploy,
        may_be_changed: bool = False,
    ) -> None:
        self._model, self._recent, self._deploy, self._may_be_changed = model, recent, deploy, may_be_changed
        self._style = style
        self._has_own_layers = not has_only_stock_layers(model.policy)
        self._is_watched = may_be_changed or self._has_own_layers
        self._predicts = not style.explores and is_scored_by_predict(model, recent.rows())
        self._duplicate: Any = None
        # None for a network that may depend on anything.
        self._attributes: Attributes | None = None
        self._settings: Any = None
        self._recordings, self._checked_at, self._checked_at_s = 0, 0, 0.0

    def weights(self) -> Weights:
        if self._settings is None or (self._is_watched and self._settings != self._current_settings()):
            return self._publish()
        if self._is_watched and self._attributes and not self._attributes.are_unchanged():
            if not isinstance(self.plan.model, TorchPolicy):
                return self._publish()
            # A policy in torch gets all its data with the weights, but code may have changed too.
            self._watch()
        elif not self._is_check_due():
            return self._read()
        return self._check() or self._publish()

    def _is_check_due(self) -> bool:
        if self._may_be_changed and not self._attributes:
            return True
        if self._has_own_layers and self._model.num_timesteps - self._checked_at >= CHECK_EVERY_STEPS:
            return True
        return time.monotonic() - self._checked_at_s >= CHECK_EVERY_S

    def _publish(self) -> Weights:
        """Make the actors anew. If a recording does not agree, torch may, since it rounds as the learner does."""
        self.preprocess, self._settings = ObservationPreprocessor(self._model), self._current_settings()
        obstacle = self._watch()
        if self._predicts:
            obstacle = "the policy acts in its own way"
        elif self._recordings >= MAX_RECORDINGS:
            obstacle = obstacle or "the policy keeps being changed"
        self.plan = in_torch = plan_for(self._model, self._recent.rows(), self._style, self._predicts)
        if not obstacle:
            obstacle = self._record()
            if not obstacle and (weights := self._check()):
                self.path = "traced"
                return weights
        self.plan, self.path = in_torch, f"torch ({obstacle or 'its recording rounds too differently'})"
        if weights := self._check():
            return weights
        raise GymwireError(
            "The workers' copy of the policy does not compute what the learner's does, so training would act with "
            "another network. The copy gets the parameters, and the tensors, arrays, numbers and text in the "
            "network's attributes. It does not get code that is changed later, such as a hook, a function, a layer "
            "or a global, nor the state of another library's object. Keep what changes in a plain attribute."
        )

    def _watch(self) -> str | None:
        """Note the network's attributes as they are now. Returns why it cannot be recorded, if that is so."""
        try:
            self._attributes = Attributes(self._model.policy)
        except Untraceable as reason:
            self._attributes = None
            return f"the policy cannot be traced: {reason}"
        return None

    def _record(self) -> str | None:
        """Turn the plan into that of a recording, or say why not."""
        unbuilt = self.plan.model
        assert isinstance(unbuilt, TorchPolicy)
        self._recordings += 1
        self._duplicate = self._duplicate or unbuilt.build()
        width = probe_of(self._model, self.plan, self._recent.rows()).readings.shape[1]
        try:
            self.plan, self._tensors = record_step(
                self.plan, unbuilt.around(self._duplicate), self._model.policy, width
            )
        except Untraceable as reason:
            return f"the policy cannot be traced: {reason}"
        return None

    def _current_settings(self) -> Any:
        model, normalizer = self._model, self._model.get_vec_normalize_env()
        return (
            model.policy,
            model.sde_sample_freq,
            normalizer and (normalizer.norm_obs, normalizer.clip_obs, normalizer.epsilon),
        )

    def _read(self) -> Weights:
        policy, moments = self._model.policy, moments_of(self._model)
        if isinstance(self.plan.model, TorchPolicy):
            weights = Weights(list(moments.values()), state_of(policy).in_numpy())
            tensors = [each for each in (*policy.parameters(), *policy.buffers()) if each.layout is torch.strided]
            learned = [*weights.arrays, *map(as_array, tensors)]
        else:
            sources = self._tensors | moments
            weights = Weights([as_array(sources[name]) for name in self.plan.weight_names])
            learned = weights.arrays
        # NaN in an action could reach a real device. A sum of squares is the quickest way to find one.
        if any(cmath.isnan(np.vdot(part, part)) for part in learned):
            raise Diverged
        return weights

    def _check(self) -> Weights | None:
        """The weights, if the actors compute from them what the learner's policy does."""
        self._checked_at, self._checked_at_s = self._model.num_timesteps, time.monotonic()
        weights, observations = self._read(), self._recent.rows()
        agrees = self._deploy(self.plan, weights, probe_of(self._model, self.plan, observations))
        if self._is_watched and not self._predicts and (own_way := own_way_of_acting(self._model, observations)):
            raise GymwireError(
                f"{own_way}, which it did not at the start. Make them agree. Or override the algorithm's "
                "collect_rollouts, and it runs in lock-step and acts as SB3 does."
            )
        return weights if agrees else None
