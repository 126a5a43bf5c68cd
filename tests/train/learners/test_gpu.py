"""The learner on a GPU, with the workers on CPUs."""

import pytest
import torch
from support import summary_of, train
from toys import Spy, spy

from gymwire.train import load_policy
from gymwire.train.cli.train import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.usefixtures("shared_ray"),
]


@pytest.mark.parametrize(
    "overrides",
    [
        ("algo=ppo", "algo.n_steps=32", "steps=2560"),
        ("algo=dqn", "steps=1600"),
        ("algo=sac", "env.kwargs.continuous=true", "steps=800"),
    ],
)
def test_a_run_learns_on_the_gpu_and_goes_on_without_one(overrides):
    tuning = ("algo.learning_rate=5e-3", "algo.gamma=0.2", "normalize=true")
    summary = train("env.id=toy_envs:Mimic", "device=cuda", *tuning, *overrides, spy(), workers=2)
    assert Spy.last.model.policy.device.type == "cuda" and summary["eval_mean_reward"] > 4.2
    assert load_policy("run").model.device.type == "cpu"
    for device, more in (("cuda", 256), ("cpu", 512)):
        assert main(["resume=run", f"device={device}", f"steps={summary['steps'] + more}"]) == 0
        assert summary_of("run")["eval_mean_reward"] > 4.2


@pytest.mark.parametrize(("observed", "device"), [("vector", "cpu"), ("image", "cuda")])
def test_the_default_takes_the_gpu_for_large_networks_only(observed, device):
    train("env.id=toy_envs:Dice", f"env.kwargs.observed={observed}", "algo.n_steps=8", "steps=128", spy(), workers=2)
    assert Spy.last.model.policy.device.type == device
