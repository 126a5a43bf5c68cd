"""Keeping the actors equal to the learner's policy, and proving it on real observations."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ...envs.errors import GymwireError
from ..acting.actor import Actor, ActorPlan, Noise, Probe, Weights
from ..batches import Batch, by_key, each, join, setter, take
from ..graphs.record import Untraceable, record
from ..graphs.snapshot import Snapshot
from ..pool import Pool
from .network_state import as_array, restore_state, state_of
from .preprocessing import ObservationPreprocessor, moments_of
from .steps import Diverged, PolicyBuilder, Predictor, TorchPolicy, is_stock, noise_for

MAX_BLOCK = 32
# A recording costs as much as many fragments, so a policy that keeps being changed runs in torch.
MAX_RECORDINGS = 10
# Steps between two checks of the actors: with nothing but SB3's own code at work, and otherwise.
CHECK_EVERY, CHECK_WATCHED_EVERY = 4096, 512
SAMPLE_ROWS = 8

# Gives the actors a plan, if it is a new one, and says whether they then agree with the probe.
Deploy = Callable[[ActorPlan, Weights, Probe], bool]


class ActorsDiffer(GymwireError):
    """What would act is not what is being trained."""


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


class WeightSource:
    """The learner's side of the actors. Whatever `weights()` returns is for actors that have been checked.

    An actor is a second policy, built from the same seed and given all the data of the learner's. It is a recording
    of that policy where one can be made, and the policy itself otherwise.
    """

    plan: ActorPlan
    # How the actors compute, and why.
    path: str

    def __init__(
        self,
        model: BaseAlgorithm,
        rows: int,
        built_in: bool,
        sample: RecentObservations,
        deploy: Deploy,
        has_callbacks: bool = False,
    ) -> None:
        self._model, self._built_in, self._sample, self._deploy = model, built_in, sample, deploy
        self._block = min(rows, MAX_BLOCK)
        self._is_watched = has_callbacks or not is_stock(model.policy)
        self._twin: Any = None
        self._snapshot: Snapshot | None = None
        self._settings: Any = None
        self._recordings, self._checked_at = 0, 0

    def weights(self) -> Weights:
        if self._settings is None or (self._is_watched and self._settings != self._current_settings()):
            return self._publish()
        if self._is_watched and not (self._snapshot and self._snapshot.holds()):
            if not isinstance(self.plan.model, TorchPolicy):
                return self._publish()
            # A policy in torch gets all its data with the weights, but code may have changed too.
            self._snapshot = _snapshot_of(self._model.policy) if self._snapshot else None
        elif self._model.num_timesteps - self._checked_at < (CHECK_WATCHED_EVERY if self._is_watched else CHECK_EVERY):
            return self._read()
        return self._check() or self._publish()

    def _publish(self) -> Weights:
        """Make the actors anew. A recording follows the learner's globals, and torch rounds as the learner does."""
        self.lens, self._settings = ObservationPreprocessor(self._model), self._current_settings()
        records = self._built_in and self._recordings < MAX_RECORDINGS
        for tries_recording in (records, not records) if self._built_in else (False,):
            self._make_plan(tries_recording)
            if weights := self._check():
                return weights
        raise ActorsDiffer(
            "The workers' copy of the policy does not compute what the learner's does, so training would act with "
            "another network. The copy gets the parameters, and the tensors, arrays, numbers and text in the "
            "network's attributes. It does not get code that is changed later, such as a hook, a function, a layer "
            "or a global, nor the state of another library's object. Keep what changes in a plain attribute."
        )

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
        # NaN in an action could reach a real device.
        if any(np.isnan(part).any() for part in learned):
            raise Diverged
        return weights

    def _check(self) -> Weights | None:
        """The weights, if the actors compute from them what the learner's policy does."""
        self._checked_at = self._model.num_timesteps
        weights = self._read()
        probe = probe_of(self._model, self._built_in, self._sample.rows(), self._block, self.plan.noise)
        agrees = self._deploy(self.plan, weights, probe)
        if self._is_watched:
            head_of(self._model, self._built_in).refuse_other_ways_of_acting(self._sample.rows())
        return weights if agrees else None

    def _make_plan(self, tries_recording: bool) -> None:
        model, moments = self._model, moments_of(self._model)
        keywords = model.policy_kwargs | ({"use_sde": model.use_sde} if isinstance(model, OnPolicyAlgorithm) else {})
        build = functools.partial(model.policy_class, model.observation_space, model.action_space, abs, **keywords)
        head = (TorchPolicy if self._built_in else Predictor)(PolicyBuilder(build, model.seed or 0), self.lens, moments)
        noise = noise_for(model, self._sample.rows()) if self._built_in else Noise()
        squashed = self._built_in and model.policy.squash_output
        self.plan = ActorPlan(head, list(moments), self._block, self.lens.space, model.action_space, noise, squashed)
        self.path, self._snapshot = "torch", _snapshot_of(model.policy) if self._is_watched else None
        if tries_recording:
            try:
                self._record(head)
            except Untraceable as reason:
                self._recordings, self.path = MAX_RECORDINGS, f"torch (the policy cannot be traced: {reason})"
        elif self._built_in:
            self.path = "torch (the policy keeps being changed, or its recording rounds too differently)"

    def _record(self, unbuilt: TorchPolicy) -> None:
        plan, policy = self.plan, self._model.policy
        self._recordings += 1
        if self._is_watched and not self._snapshot:
            raise Untraceable("it holds Python state that cannot be watched for changes")
        self._twin = self._twin or unbuilt.build()
        head, state = unbuilt.around(self._twin), state_of(policy)
        restore_state(self._twin, state)
        actor = Actor(dataclasses.replace(plan, model=lambda: head), plan.block)
        space, rng = copy.deepcopy(plan.observation_space), np.random.default_rng(0)
        space.seed(0)
        trial = [space.sample() for _ in range(plan.block)], rng.normal(size=actor.noise.shape)

        def vary() -> None:
            for row, observation in enumerate(trial[0]):
                setter(actor.observations)(row, observation)
            actor.noise[:] = trial[1]

        block = {name: torch.from_numpy(array) for name, array in actor.block(0).items()}
        width = probe_of(self._model, True, self._sample.rows(), plan.block, plan.noise).readings.shape[1]
        readings = torch.zeros(plan.block, width)

        def act() -> None:
            readings.copy_(head.fill(block))

        ours = state_of(self._twin).arrays
        named = {path: ours[path] for path in state.arrays if isinstance(ours.get(path), torch.Tensor)}
        graph = record(
            act, vary, [block["actions"], readings], named | head.moments | block | {"readings": readings}, self._twin
        )
        self._tensors = {path: state.arrays[path] for path in named if path in graph.named}
        plan.model, plan.weight_names = graph, [*self._tensors, *(name for name in head.moments if name in graph.named)]
        self.path = "traced"


def evaluation_weights(model: BaseAlgorithm, built_in: bool, sample: RecentObservations, pool: Pool) -> Weights:
    """For actors that take one observation at a time, so that no score depends on how the replicas are grouped."""
    return WeightSource(model, 1, built_in, sample, functools.partial(pool.deploy, "evaluation")).weights()


def _snapshot_of(policy: torch.nn.Module) -> Snapshot | None:
    """None for a policy that holds too much, or something that cannot be compared."""
    try:
        snapshot = Snapshot(policy)
    except Exception:
        return None
    return None if snapshot.is_large else snapshot


def head_of(model: BaseAlgorithm, built_in: bool) -> TorchPolicy:
    """The learner's own policy, as a function of raw observations."""
    return (TorchPolicy if built_in else Predictor)(None, ObservationPreprocessor(model), moments_of(model)).around(
        model.policy
    )


def probe_of(
    model: BaseAlgorithm, built_in: bool, observations: Batch, block: int, noise: Noise, drawn: Any = None
) -> Probe:
    """What the learner's own policy makes of the observations, in whole blocks. `drawn` is the noise to use."""
    count = len(next(iter(by_key(observations).values())))
    rows = np.arange(-(-count // block) * block) % count
    observations = take(observations, rows)
    drawn = np.random.default_rng(0).normal(size=(len(rows), *noise.shape)) if drawn is None else drawn
    probe = Probe(observations, drawn.astype(np.float32), np.empty(0), 1e-3 if model.device.type == "cpu" else 2e-2)
    head = head_of(model, built_in)
    plan = ActorPlan(lambda: head, [], block, head.lens.space, model.action_space, noise, False)
    with head.evaluating():
        return probe._replace(readings=Actor(plan, block).read(probe))
