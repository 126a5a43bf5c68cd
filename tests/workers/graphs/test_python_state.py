"""A recording is made again when anything that the network reads in Python has changed, and only then."""

import collections
import dataclasses
import functools
import logging
import random
import types

import numpy as np
import pytest
import torch
from pydantic import BaseModel
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from twins import twins, update_and_compare

# `log` shares its name with an attribute that the network reads.
SCALE, log = 1.0, []
SETTINGS = types.ModuleType("settings")
SETTINGS.factor = 1.0


@dataclasses.dataclass
class Knobs:
    scale: float = 1.0


class Model(BaseModel):
    scale: float = 1.0


class Reversal(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Reversal.strength


@torch.no_grad()
def scale_of_the_day():
    return SCALE * SETTINGS.factor * scale_of_the_day.boost * constant()


scale_of_the_day.boost = 1.0


@functools.cache
def constant():
    return 1.0


class Tunable(BaseFeaturesExtractor):
    default = 1.0

    def __init__(self, observation_space):
        super().__init__(observation_space, 3)
        self.layer, self.log = torch.nn.Linear(3, 3), logging.getLogger(__name__)
        self.nested, self.queue, self.array = {"a": [1.0]}, collections.deque([1.0]), np.ones(3)
        self.knobs, self.model, self.statistics = Knobs(), Model(), RunningMeanStd()
        self.switches = {"on": None}
        hidden = 1.0

        def turn(value):
            nonlocal hidden
            hidden = value

        self.turn, self.read = turn, lambda: hidden

    def forward(self, x):
        self.log.debug("forward")
        held = self.nested["a"][0] * self.queue[-1] * self.knobs.scale * self.model.scale
        held *= float(self.statistics.var) + ("on" in self.switches)
        scale = held * self.default * self.read() * scale_of_the_day()
        return Reversal.apply(self.layer(x * scale * torch.tensor(self.array, dtype=torch.float32)))


CHANGES = {
    "a global": lambda _, patch: patch.setitem(globals(), "SCALE", 2.0),
    "another module": lambda _, patch: patch.setattr(SETTINGS, "factor", 2.0),
    "a class": lambda _, patch: patch.setattr(Tunable, "default", 2.0),
    "only the gradient": lambda _, patch: patch.setattr(Reversal, "strength", -1.0),
    "a new attribute": lambda network, _: setattr(network, "default", 2.0),
    "a list in a dict": lambda network, _: network.nested["a"].__setitem__(0, 2.0),
    "a deque": lambda network, _: network.queue.append(2.0),
    "an array": lambda network, _: network.array.fill(2),
    "a dataclass": lambda network, _: setattr(network.knobs, "scale", 2.0),
    "a pydantic model": lambda network, _: setattr(network.model, "scale", 2.0),
    "one of SB3's objects": lambda network, _: network.statistics.update(np.arange(4.0)),
    "a renamed key": lambda network, _: network.switches.update(off=network.switches.pop("on")),
    "a function's attribute": lambda _, patch: patch.setattr(scale_of_the_day, "boost", 2.0),
    "a tensor's hook": lambda network, _: network.layer.weight.register_hook(torch.neg),
    "a closure": lambda network, _: network.turn(2.0),
    "a hook": lambda network, _: network.layer.register_forward_hook(lambda _, __, out: out * 2),
}


def tunable(stock_class=PPO):
    stock, ours = twins(stock_class, "vector", "box", {"policy_kwargs": {"features_extractor_class": Tunable}})
    update_and_compare(stock, ours, 0.9)
    return stock, ours


@pytest.mark.parametrize("where", CHANGES)
def test_a_change_between_updates_is_followed(where, monkeypatch):
    stock, ours = tunable()
    for model in (stock, ours):
        CHANGES[where](model.policy.features_extractor, monkeypatch)
    update_and_compare(stock, ours, 0.5)
    assert ours.tracer.obstacle is None


@pytest.mark.parametrize("stock_class", [PPO, SAC])
def test_what_the_network_does_not_read_costs_no_recording(stock_class):
    stock, ours = tunable(stock_class)
    tracer = ours.tracer
    log.append(1)
    update_and_compare(stock, ours, 0.5)
    assert ours.tracer is tracer and tracer.obstacle is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "obstacle"),
    [
        (lambda: torch.eye(2).to_sparse(), None),
        (lambda: torch.jit.script(torch.nn.Tanh()), None),
        (random.SystemRandom, "cannot be traced"),
        (lambda: np.zeros(2**20), "too much Python state"),
    ],
)
def test_whatever_a_network_holds_it_trains_as_stock_does(make, obstacle):
    stock, ours = tunable()
    for model in (stock, ours):
        model.policy.features_extractor.held = make()
    for progress in (0.5, 0.3):
        update_and_compare(stock, ours, progress)
    assert obstacle in ours.tracer.obstacle if obstacle else ours.tracer.obstacle is None


def test_a_hook_that_collects_is_called_for_every_minibatch():
    stock, ours = tunable()
    theirs, mine = [], []
    for model, calls in ((stock, theirs), (ours, mine)):
        model.policy.value_net.register_forward_hook(lambda *_, calls=calls: calls.append(1))
    update_and_compare(stock, ours, 0.5)
    assert len(mine) >= len(theirs) == 6
