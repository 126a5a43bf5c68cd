"""`load_policy` builds only what a policy is made of, unless the caller trusts the run."""

import shutil
from pathlib import Path

import pytest
from guessing import BRIEFLY, Coin, CoinServer
from support import train

from gymwire.envs import GymwireError
from gymwire.train import load_policy
from gymwire.train.runs.saved import archives

POLICY = Path("run/policy/model.zip")
TOUCH = {"_target_": "os.system", "command": "touch ran"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trust") / "run"
    with CoinServer() as server:
        train(*server.overrides, *BRIEFLY, "env.replicas=1", "eval.episodes=0", output=folder)
    return folder


@pytest.fixture
def edited(trained):
    """`edited(algo, env)` changes those sections of the card in a copy of the run."""
    shutil.copytree(trained, "run")
    Path("run/shipped.py").write_text("open('ran', 'w').close()\nfrom guessing import Bonus, NameTheCoin")

    def edit(algo=(), env=(), **others):
        card = archives.read(POLICY)
        archives.amend_card(POLICY, {"algo": card["algo"] | dict(algo), "env": card["env"] | dict(env), **others})

    return edit


@pytest.mark.parametrize(
    "change",
    [
        {"algo": {"_target_": "subprocess.Popen"}},
        {"algo": {"gamma": TOUCH}},
        {"algo": {"policy": "subprocess.Popen"}},
        {"algo": {"policy_kwargs": {"net_arch": [TOUCH]}}},
        {"algo": {"policy_kwargs": {"activation_fn": "os.abort"}}},
        {"algo": {"policy_kwargs": {"optimizer_kwargs": {"a": {"_object_": "os.system"}}}}},
        {"algo": {"gamma": {"_target_": "stable_baselines3.A2C", "policy": "MlpPolicy", "env": "run.shipped:A-v0"}}},
        {"env": {"wrappers": ["builtins.print"]}},
        {"env": {"wrappers": [{"_target_": "gymnasium.wrappers.TimeLimit", "max_episode_steps": TOUCH}]}},
        {"env": {"wrappers": ["run/shipped.py:Bonus"]}},
        {"env": {"wrappers": ["run.shipped.Bonus"]}},
        {"env": {"id": "run/shipped.py:NameTheCoin"}},
        {"env": {"id": "shipped:NameTheCoin"}, "project": "run"},
        {"env": {"id": "unittest.__main__:Env"}},
    ],
    ids=str,
)
def test_a_run_that_names_anything_else_is_refused_and_nothing_runs(edited, change):
    edited(**change)
    with pytest.raises(GymwireError, match="trusted=True"):
        load_policy("run")
    assert not list(Path().rglob("ran"))


def test_what_only_training_needs_is_never_built(edited):
    monitor = {"_target_": "stable_baselines3.common.monitor.Monitor", "filename": "ran"}
    edited({"learning_rate": TOUCH, "clip_range": {"_object_": "os.system"}}, {"wrappers": [monitor]})
    assert load_policy("run").act(Coin(side=0, age=0)).side in (0, 1)
    assert not list(Path().rglob("ran*"))


def test_a_trusted_run_may_name_any_code(edited):
    doubled = {"_target_": "gymnasium.wrappers.TransformReward", "func": {"_object_": "builtins.abs"}}
    edited(env={"wrappers": ["run/shipped.py:Bonus", doubled]})
    assert load_policy("run", trusted=True).act(Coin(side=0, age=0)).side in (0, 1)
    assert Path("ran").exists()
