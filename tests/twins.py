"""A stock model beside one whose updates are recorded, and comparing the two."""

import copy

import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import LinearSchedule, set_random_seed
from toy_envs import Dice

from gymwire.train.learners.fragment_learner import updater_for

ON = {"n_steps": 20, "batch_size": 16, "n_epochs": 2, "ent_coef": 0.01, "clip_range": LinearSchedule(0.05, 0.01, 1)}


OFF = {"learning_starts": 1000, "batch_size": 16, "buffer_size": 100}


SMALL = {"net_arch": [16, 16]}


def twins(stock_class, observed, played, settings, may_be_changed=True):
    """A stock model and a traced one, with the same weights and the same full buffer."""
    torch.set_num_threads(1)
    env = make_vec_env(Dice, 2, env_kwargs={"observed": observed, "played": played})
    settings = {
        "learning_rate": LinearSchedule(3e-3, 1e-4, 1),
        **{PPO: ON, RecurrentPPO: ON, A2C: {"n_steps": 20}}.get(stock_class, OFF),
        **settings,
    }
    settings["policy_kwargs"] = {**SMALL, **settings.get("policy_kwargs", {})}
    policy = "MultiInputPolicy" if observed in ("parts", "dict") else "MlpPolicy"
    policy = "MlpLstmPolicy" if stock_class is RecurrentPPO else policy
    stock, ours = (stock_class(policy, env, seed=1, **copy.deepcopy(settings)) for _ in range(2))
    for model in (stock, ours):
        model.set_logger(Logger(None, []))
    stock.train = lambda **_: None
    stock.learn(40)
    del stock.train
    name = "rollout_buffer" if hasattr(stock, "rollout_buffer") else "replay_buffer"
    setattr(ours, name, copy.deepcopy(getattr(stock, name)))
    ours.set_parameters(copy.deepcopy(stock.get_parameters()))
    stock.logger.dump()
    ours.updater = updater_for(ours, may_be_changed, traced=True)
    return stock, ours


def update_and_compare(stock, ours, progress):
    for model in (stock, ours):
        set_random_seed(int(progress * 100))
        model._current_progress_remaining = progress
        model.train() if hasattr(model, "rollout_buffer") else model.train(gradient_steps=3, batch_size=16)
    mine, theirs = ours.get_parameters(), stock.get_parameters()
    for name in theirs:
        if "optimizer" in name:
            assert mine[name]["param_groups"] == theirs[name]["param_groups"]
            mine[name], theirs[name] = mine[name]["state"], theirs[name]["state"]
    torch.testing.assert_close(mine, theirs, rtol=1e-3, atol=2e-5)
    assert dict(ours.logger.name_to_value) == pytest.approx(dict(stock.logger.name_to_value), rel=1e-3, abs=1e-5)
