"""Recording the policy step, so that actors can replay it without torch."""

import copy
import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch

from ..acting.actor import Actor, ActorPlan
from ..batches import each
from ..graphs.record import record
from .network_state import restore_state, state_of
from .steps import TorchPolicy


class RecordedStep(NamedTuple):
    """The plan of an actor that replays, and the learner's own tensors that its weights are read from."""

    plan: ActorPlan
    tensors: dict[str, Any]


def record_step(plan: ActorPlan, duplicate: TorchPolicy, learned: torch.nn.Module, readings_width: int) -> RecordedStep:
    """`duplicate` is a CPU copy of the `learned` policy, and is given its data first. May raise `Untraceable`."""
    state = state_of(learned)
    restore_state(duplicate.policy, state)
    actor = Actor(dataclasses.replace(plan, model=lambda: duplicate), plan.block)
    block, readings = each(torch.from_numpy, actor.block(0)), torch.zeros(plan.block, readings_width)

    def act() -> None:
        readings.copy_(duplicate.fill(block))

    def vary() -> None:
        space, rng = copy.deepcopy(plan.observation_space), np.random.default_rng(0)
        space.seed(0)
        for row in range(plan.block):
            actor.show(row, space.sample(), rng.random(plan.mask_width) < 0.8, starts_episode=False)
        actor.noise[:], actor.states[:] = rng.normal(size=actor.noise.shape), rng.normal(size=actor.states.shape)

    ours = state_of(duplicate.policy).arrays
    data = {path: ours[path] for path in state.arrays if isinstance(ours.get(path), torch.Tensor)}
    named = data | duplicate.moments | block | {"readings": readings}
    graph = record(
        act,
        vary,
        [block["actions"], block["log_probs"], block["values"], block["next_state"], readings],
        named,
        duplicate.policy,
    )
    tensors = {path: state.arrays[path] for path in data if path in graph.named}
    weight_names = [*tensors, *(name for name in duplicate.moments if name in graph.named)]
    return RecordedStep(dataclasses.replace(plan, model=graph, weight_names=weight_names), tensors)
