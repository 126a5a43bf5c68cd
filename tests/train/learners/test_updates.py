"""Each traced update gives the weights, optimiser state and logs of stock SB3's own."""

import copy
import math

import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from toys import Branching, Drawing, Quirky, Unusual
from twins import twins, update_and_compare

from gymwire.train.learners.recurrent import RecurrentUpdater
from gymwire.train.learners.updater import MAX_RECORDINGS


@pytest.mark.parametrize(
    ("stock_class", "observed", "played", "settings"),
    [
        (PPO, "vector", "discrete", {}),
        (PPO, "index", "multi", {"clip_range_vf": 0.02}),
        (PPO, "parts", "binary", {"normalize_advantage": False}),
        (PPO, "vector", "box", {"target_kl": 1e-3, "n_epochs": 6, "batch_size": 13}),
        (PPO, "vector", "box", {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": -2}}),
        (
            PPO,
            "vector",
            "discrete",
            {"policy_kwargs": {"features_extractor_class": Unusual, "share_features_extractor": False}},
        ),
        (A2C, "vector", "discrete", {"ent_coef": 0.01}),
        (A2C, "vector", "box", {"normalize_advantage": True, "use_rms_prop": False}),
        (DQN, "vector", "discrete", {"n_steps": 3, "max_grad_norm": 0.3}),
        # Wide enough for oneDNN. Smooth, since among this many ReLUs rounding always tips one over.
        (
            SAC,
            "vector",
            "box",
            {"policy_kwargs": {"net_arch": [768, 768], "activation_fn": torch.nn.Tanh}, "learning_rate": 2e-4},
        ),
        (DQN, "parts", "discrete", {}),
        (SAC, "vector", "box", {"target_update_interval": 2}),
        (SAC, "index", "box", {"use_sde": True, "ent_coef": 0.1}),
        (
            SAC,
            "vector",
            "box",
            {"policy_kwargs": {"features_extractor_class": Unusual, "share_features_extractor": True}},
        ),
        (TD3, "vector", "box", {}),
        (DDPG, "parts", "box", {}),
    ],
)
def test_traced_update_matches_stock(stock_class, observed, played, settings):
    stock, ours = twins(stock_class, observed, played, settings)
    before = ours.policy.parameters_to_vector()
    for progress in (0.9, 0.5, 0.2):
        update_and_compare(stock, ours, progress)
    assert ours.updater.tracer.obstacle is None
    if stock_class is DQN:
        torch.testing.assert_close(*([part.grad for part in model.q_net.parameters()] for model in (ours, stock)))
    assert np.abs(ours.policy.parameters_to_vector() - before).max() > 1e-3
    if "target_kl" in settings:
        assert ours._n_updates < 3 * settings["n_epochs"]


@pytest.mark.parametrize("through_numpy", [False, True])
def test_a_policy_that_cannot_be_traced_still_matches_stock(through_numpy):
    extractor = {"features_extractor_class": Branching, "features_extractor_kwargs": {"through_numpy": through_numpy}}
    stock, ours = twins(PPO, "vector", "discrete", {"policy_kwargs": extractor})
    update_and_compare(stock, ours, 0.5)
    assert ours.updater.tracer.obstacle


def quirky(quirk=None, **more):
    extractor = {
        "features_extractor_class": Drawing if "draws " in str(quirk) else Quirky,
        "features_extractor_kwargs": {"quirk": quirk},
    }
    return {"policy_kwargs": extractor | more}


@pytest.mark.parametrize(
    "quirk",
    [
        *("counts", "appends", "draws", "draws in Python", "draws alone", "skips", "recomputes"),
        *("assigns a buffer", "assigns a weight", "reads a weight", "lists a weight", "counts from a default"),
    ],
)
def test_what_a_network_does_in_python_is_not_frozen(quirk):
    stock, ours = twins(PPO, "vector", "discrete", quirky(quirk))
    for progress in (0.9, 0.5):
        update_and_compare(stock, ours, progress)
    assert ours.updater.tracer.obstacle


@pytest.mark.parametrize("stock_class", [TD3, DDPG])
def test_an_extractor_that_actor_and_critic_share_is_trained(stock_class):
    stock, ours = twins(stock_class, "vector", "box", quirky(share_features_extractor=True))
    before = ours.actor.features_extractor.layer.weight.clone()
    update_and_compare(stock, ours, 0.5)
    assert "share" in ours.updater.path() and not torch.equal(before, ours.actor.features_extractor.layer.weight)


def test_what_a_callback_assigns_to_is_followed_and_recorded_only_so_often():
    stock, ours = twins(PPO, "vector", "discrete", quirky("dropout"))
    changes = [
        lambda network: setattr(network.dropout, "p", network.dropout.p + 0.1),
        lambda network: setattr(network, "mean", network.mean + 1),
        lambda network: setattr(network.layer.bias, "data", network.layer.bias.data / 2),
    ]
    for count, change in enumerate(changes * 4, 2):
        for model in (stock, ours):
            change(model.policy.features_extractor)
        update_and_compare(stock, ours, 1 / count)
        assert bool(ours.updater.tracer.obstacle) == (count > MAX_RECORDINGS)


def convolutional_twins(stock_class, played):
    """Without ReLUs: among this many, rounding tips one over on some CPUs, and the gradients part."""
    models = twins(stock_class, "dict", played, {"learning_rate": 1e-4})
    for layer in (layer for model in models for layer in model.policy.modules()):
        if type(layer) is torch.nn.ReLU:
            layer.forward = torch.tanh
    return models


@pytest.mark.parametrize(
    ("stock_class", "played"), [(PPO, "discrete"), (A2C, "box"), (DQN, "discrete"), (SAC, "box"), (TD3, "box")]
)
def test_a_convolutional_update_matches_stock(stock_class, played):
    stock, ours = convolutional_twins(stock_class, played)
    update_and_compare(stock, ours, 0.5)
    assert "convolutions" in ours.updater.tracer.obstacle


class Viewing(BaseFeaturesExtractor):
    """Fails on images whose channels lie side by side in memory."""

    def __init__(self, space):
        super().__init__(space, 2 * math.prod(space.shape[1:]))
        self.layer = torch.nn.Conv2d(space.shape[0], 2, 1)

    def forward(self, images):
        return self.layer(images if torch.is_grad_enabled() else images.contiguous()).view(len(images), -1)


def test_a_users_own_convolutions_get_images_in_sb3s_layout():
    stock, ours = twins(PPO, "image", "discrete", {"policy_kwargs": {"features_extractor_class": Viewing}})
    update_and_compare(stock, ours, 0.5)


def test_a_change_of_the_weights_layout_changes_no_update():
    stock, ours = convolutional_twins(PPO, "discrete")
    for progress in (0.9, 0.5):
        update_and_compare(stock, ours, progress)
        for model in (stock, ours):
            model.policy.to(memory_format=torch.channels_last)


def test_a_parameter_that_was_frozen_for_a_while_keeps_its_own_step_count():
    stock, ours = twins(PPO, "vector", "box", {})
    for progress, trains in ((0.9, True), (0.7, False), (0.5, True)):
        for model in (stock, ours):
            model.policy.log_std.requires_grad_(trains)
        # As a resumed run does.
        ours.updater.start_tracing()
        update_and_compare(stock, ours, progress)


def test_changes_that_a_callback_makes_between_updates_are_followed():
    stock, ours = twins(PPO, "vector", "box", {})
    update_and_compare(stock, ours, 0.9)
    earlier = copy.deepcopy(stock.get_parameters())
    stock.ent_coef = ours.ent_coef = 0.3
    update_and_compare(stock, ours, 0.8)
    for model in (stock, ours):
        model.set_parameters(copy.deepcopy(earlier))
    update_and_compare(stock, ours, 0.7)
    assert ours.updater.tracer
    for model in (stock, ours):
        model.policy.log_std.requires_grad_(False)
    update_and_compare(stock, ours, 0.6)
    assert not ours.updater.tracer


@pytest.mark.parametrize("group_steps", [4, 1024])
@pytest.mark.parametrize("policy_kwargs", [{"n_lstm_layers": 2}, {"shared_lstm": True, "enable_critic_lstm": False}])
def test_a_recurrent_update_over_whole_sequences_matches_stock(policy_kwargs, group_steps, monkeypatch):
    monkeypatch.setattr("gymwire.train.learners.recurrent.GROUP_STEPS", group_steps)
    stock, ours = twins(RecurrentPPO, "vector", "box", {"policy_kwargs": {"lstm_hidden_size": 8, **policy_kwargs}})
    assert isinstance(ours.updater, RecurrentUpdater) and ours.rollout_buffer.episode_starts[1:].any()
    for progress in (0.9, 0.5):
        update_and_compare(stock, ours, progress)
