"""Other libraries' private names still mean what Gymwire takes them for. test_private_ray.py has more of Ray's."""

import io
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from toy_envs import Dice, Gated

from gymwire.train.config.hydra_internals import config_loader
from gymwire.workers.internals import sb3_internals as sb3
from gymwire.workers.internals import torch_internals as internals


def dice(played="discrete"):
    return make_vec_env(Dice, 2, env_kwargs={"played": played})


def test_an_algorithms_counters_and_last_observations():
    model = DQN("MlpPolicy", VecNormalize(dice()), learning_starts=0, buffer_size=99, stats_window_size=7).learn(32)
    private = sb3.AlgorithmInternals(model)
    assert (private.updates, private.total_steps, private.progress_remaining, private.stats_window) == (4, 32, 0, 7)
    assert private.episodes == model.replay_buffer.dones.sum() and private.last_episode_starts.shape == (2,)
    np.testing.assert_allclose(model.env.normalize_obs(private.last_raw_observations), private.last_observations)
    assert [getattr(model, name) for name in sb3.COUNTERS] == [4, private.episodes, 16, 0]
    model.num_timesteps = 1
    private.update_progress()
    private.after_step()
    assert private.progress_remaining == 31 / 32 and 0.05 < model.exploration_rate < 1
    model.lr_schedule = lambda _: 0.5
    private.update_learning_rate(model.policy.optimizer)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0.5
    assert {"policy", "replay_buffer"} <= private.unpickled_names()
    lstm = RecurrentPPO("MlpLstmPolicy", dice(), policy_kwargs={"lstm_hidden_size": 3})
    assert sb3.AlgorithmInternals(lstm).last_lstm_states.vf[1].shape == (1, 2, 3)


@pytest.mark.parametrize("cls", [PPO, MaskablePPO, RecurrentPPO, SAC])
def test_collecting_leaves_a_part_of_each_step_to_no_method_that_we_overlook(cls):
    model = cls(next(iter(cls.policy_aliases)), Gated() if cls is MaskablePPO else dice("box"), **sb3.WITHOUT_SETUP)
    assert not hasattr(model, "policy")
    names = cls.collect_rollouts.__code__.co_names
    called = {name for name in names if name.startswith("_") and callable(getattr(model, name, None))}
    ours = {"_on_step", "_update_current_progress_remaining"}
    assert called - ours == set(sb3.OFF_POLICY_STEP_METHODS if cls is SAC else sb3.ON_POLICY_STEP_METHODS)


def test_replaced_methods_are_called_and_not_saved_and_the_action_noise_stays_one():
    noise, calls, file = NormalActionNoise(np.zeros(2), np.ones(2)), [], io.BytesIO()
    model = SAC("MlpPolicy", dice("box"), action_noise=noise, buffer_size=9)
    sb3.keep_one_action_noise(model)
    stop = RolloutReturn(0, 0, continue_training=False)
    sb3.replace_methods(model, collect_rollouts=lambda *_, **__: calls.append(model.action_noise) or stop)
    model.learn(8).save(file)
    assert calls == [noise]
    assert not {"collect_rollouts", "_setup_learn", "_excluded_save_params"} & vars(SAC.load(file)).keys()


def test_policies_and_her():
    policy, seen = PPO("MlpPolicy", dice("box"), use_sde=True).policy, torch.ones(1, 3)
    distribution = policy.get_distribution(seen)
    assert sb3.noise_features(distribution).shape == (1, 64)
    torch.testing.assert_close(sb3.likeliest_actions(policy, seen), distribution.mode())
    her = DQN("MultiInputPolicy", BitFlippingEnv(30), replay_buffer_class=HerReplayBuffer, buffer_size=9).learn(4)
    sb3.end_her_episode(her.replay_buffer, 0)
    assert her.replay_buffer.ep_length[:5, 0].tolist() == [4, 4, 4, 4, 0]


def test_torchs_operators_hooks_and_layers():
    seen = []

    class Noting(internals.OperatorMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            signature = internals.signature_of(func)
            seen.append((signature.is_mutable, signature.arguments[-1].name, signature.arguments[-1].default_value))
            return func(*args, **kwargs)

    layer = torch.nn.BatchNorm1d(2, affine=False)
    with Noting():
        layer.running_mean.add_(layer.running_var)
    assert seen == [(True, "alpha", 1)]
    parameters, buffers, layers = internals.registered_parts(layer)
    assert parameters == {"weight": None, "bias": None} and "running_var" in buffers and not layers
    for register in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
        tensor = torch.ones(1, requires_grad=True)
        assert not internals.has_hooks(tensor)
        register(tensor, print)
        assert internals.has_hooks(tensor)
    with torch.nn.modules.module.register_module_forward_pre_hook(print):
        assert any(internals.GLOBAL_HOOKS)
    with internals.unvalidated_distributions():
        torch.distributions.Normal(0, -1)
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0, -1)
    internals.import_what_optimisers_need()


def test_torchs_fused_kernels_and_event_writer():
    theirs = torch.ones(3, requires_grad=True)
    theirs.grad, optimizer = torch.arange(3.0), torch.optim.Adam([theirs], lr=0.1)
    optimizer.step()
    tensors = [torch.ones(3), torch.arange(3.0), torch.zeros(3), torch.zeros(3)]
    internals.adam_step(tensors, torch.tensor(1.0), torch.tensor(0.1), optimizer.param_groups[0])
    torch.testing.assert_close(tensors[0], theirs.detach())
    arguments = torch.randn(4, 3), torch.randn(2, 3), torch.randn(2)
    if torch.backends.mkldnn.is_available():
        torch.testing.assert_close(internals.onednn_linear(*arguments), torch.nn.functional.linear(*arguments))
    with SummaryWriter("events") as writer:
        internals.add_summary(writer, Summary(value=[{"tag": "a", "simple_value": 2}]), 7)
    assert [(each.step, each.value) for each in EventAccumulator("events").Reload().Scalars("a")] == [(7, 2)]


def test_hydra_loads_the_users_file_before_ours():
    Path("conf/algo").mkdir(parents=True)
    Path("conf/algo/ppo.yaml").write_text("# @package _global_\nmine: 1", encoding="utf-8-sig")
    files = config_loader("config").repository
    assert files.load_config("algo/ppo").header["package"] == "_global_"
    assert files.load_config("algo/sac").config._target_ == "stable_baselines3.SAC"


@pytest.mark.slow
def test_a_request_to_rays_jobs_api_has_a_deadline():
    """In a process of its own, since Ray reads its token mode once."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        code = (
            "import contextlib; from gymwire.workers.internals.ray_internals import job_client\n"
            f"job_client('http://127.0.0.1:{silent.getsockname()[1]}', 0.1, contextlib.nullcontext)"
        )
        environment["RAY_AUTH_MODE"] = "disabled"
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=60)
    assert "read timeout=0.1" in done.stderr
