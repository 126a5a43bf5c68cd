"""A network that keeps to the rule is recorded, and again after any change. Any other runs in torch, as stock does."""

import collections
import dataclasses
import functools
import logging
import math
import random
import types

import numpy as np
import pytest
import torch
from pydantic import BaseModel
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from twins import twins, update_and_compare

from gymwire.workers.graphs.attributes import Attributes, Untraceable

SCALE = 1.0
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


def updated(network, stock_class=PPO):
    stock, ours = twins(stock_class, "vector", "box", {"policy_kwargs": {"features_extractor_class": network}})
    update_and_compare(stock, ours, 0.9)
    return stock, ours


@pytest.mark.parametrize("where", CHANGES)
def test_a_network_that_may_depend_on_anything_follows_any_change(where, monkeypatch):
    stock, ours = updated(Tunable)
    for model in (stock, ours):
        CHANGES[where](model.policy.features_extractor, monkeypatch)
    update_and_compare(stock, ours, 0.5)
    assert "cannot be traced" in ours.updater.path()


class Plain(BaseFeaturesExtractor):
    default = 1.0

    def __init__(self, observation_space):
        super().__init__(observation_space, 3)
        self.layer, self.activation, self.scale = torch.nn.Linear(3, 3), torch.tanh, 1.0
        self.nested, self.switches, self.signs = {"a": [1.0]}, {"on": None}, torch.ones(3)

    @property
    def held(self):
        return self.nested["a"][-1] * (1 + ("on" in self.switches)) * math.sqrt(self.default)

    def forward(self, x, extra=(1.0,)):
        return self.activation(self.layer(x * self.signs * self.held * self.scale * max(extra)))


PLAIN_CHANGES = {
    "a number": lambda network, _: setattr(network, "scale", 2.0),
    "a class": lambda _, patch: patch.setattr(Plain, "default", 2.0),
    "a method": lambda _, patch: patch.setattr(Plain, "forward", lambda self, x: self.layer(x)),
    "a new attribute": lambda network, _: setattr(network, "default", 2.0),
    "a list in a dict": lambda network, _: network.nested["a"].__setitem__(0, 2.0),
    "a longer list": lambda network, _: network.nested["a"].append(2.0),
    "a renamed key": lambda network, _: network.switches.update(off=network.switches.pop("on")),
    "a function of torch's": lambda network, _: setattr(network, "activation", torch.sin),
    "a tensor": lambda network, _: setattr(network, "signs", -network.signs),
    "a tensor's data": lambda network, _: setattr(network.signs, "data", -network.signs),
}


@pytest.mark.parametrize("where", PLAIN_CHANGES)
def test_a_change_within_the_rule_is_recorded_again(where, monkeypatch):
    stock, ours = updated(Plain)
    for model in (stock, ours):
        PLAIN_CHANGES[where](model.policy.features_extractor, monkeypatch)
    update_and_compare(stock, ours, 0.5)
    assert ours.updater.path() == "traced"


@pytest.mark.parametrize("stock_class", [PPO, SAC])
def test_updates_alone_cost_no_recording(stock_class):
    stock, ours = updated(Plain, stock_class)
    tracer = ours.updater.tracer
    update_and_compare(stock, ours, 0.5)
    assert ours.updater.tracer is tracer and ours.updater.path() == "traced"


@pytest.mark.parametrize(
    "change",
    [
        lambda network: setattr(network, "other", np.ones(1)),
        lambda network: setattr(network, "other", torch.eye(2).to_sparse()),
        lambda network: setattr(network, "other", random.SystemRandom()),
        lambda network: setattr(network, "activation", lambda x: x),
        lambda network: network.layer.weight.register_hook(torch.neg),
        lambda network: network.layer.register_forward_hook(lambda _, __, out: out * 2),
    ],
)
def test_a_change_against_the_rule_moves_the_updates_to_torch(change):
    stock, ours = updated(Plain)
    for model in (stock, ours):
        change(model.policy.features_extractor)
    update_and_compare(stock, ours, 0.5)
    assert "cannot be traced" in ours.updater.path()


def importing(self, x):
    import time

    return x * time.time()


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: x * SCALE, "uses SCALE"),
        (lambda self, x: x * random.random(), "uses random"),
        (lambda self, x: x * len(open("file").read()), "uses open"),  # noqa: SIM115
        (importing, "uses time"),
        ((lambda hidden: lambda self, x: x * hidden)(2), "uses hidden"),
        (lambda self, x, knobs=Knobs(): x * knobs.scale, "holds a Knobs"),  # noqa: B008
    ],
)
def test_code_that_can_read_anything_else_is_named(forward, reason):
    with pytest.raises(Untraceable, match=f"Layer.forward {reason}"):
        Attributes(type("Layer", (torch.nn.Module,), {"forward": forward, "__module__": __name__})())


def test_a_hook_for_all_layers_is_noticed():
    attributes = Attributes(torch.nn.Linear(1, 1))
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not attributes.are_unchanged()
    assert attributes.are_unchanged()


def test_a_hook_that_collects_is_called_for_every_minibatch():
    stock, ours = updated(Plain)
    theirs, mine = [], []
    for model, calls in ((stock, theirs), (ours, mine)):
        model.policy.value_net.register_forward_hook(lambda *_, calls=calls: calls.append(1))
    update_and_compare(stock, ours, 0.5)
    assert len(mine) >= len(theirs) == 6


class Warming(Plain):
    def train(self, mode=True):
        self.scale += 0.5 * mode
        return super().train(mode)


def test_a_network_that_changes_itself_when_it_starts_training_is_followed_without_any_callback():
    stock, ours = twins(PPO, "vector", "box", {"policy_kwargs": {"features_extractor_class": Warming}}, False)
    for progress in (0.9, 0.5, 0.2):
        update_and_compare(stock, ours, progress)


class Head(torch.nn.Module):
    latent_dim_pi = latent_dim_vf = 3

    def forward(self, x):
        return x, x


class OwnHead(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = Head()


def test_what_sb3_calls_only_while_it_builds_a_policy_may_use_anything():
    assert Attributes(PPO(OwnHead, "Pendulum-v1").policy).are_unchanged()
