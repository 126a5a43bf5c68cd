"""Evaluating saved policies and acting with them."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from stable_baselines3 import PPO
from support import play, rows_of, summary_of, train
from toy_envs import Dice

from gymwire.envs import GymwireError, make
from gymwire.envs.imports import locate
from gymwire.train import load_policy
from gymwire.train.cli import evaluate
from gymwire.train.runs.saved import archives
from gymwire.train.scoring import student_t95

pytestmark = pytest.mark.slow

DICE = ("env.id=toy_envs:Dice", "env.kwargs.played=box", "algo.n_steps=16", "steps=512")
ROOM = """
from typing import ClassVar, Literal
from pydantic import Field
from gymwire.envs import Action, Connection, Env, Observe

class Room(Observe):
    observe_type: ClassVar[str] = "room"
    celsius: float = Field(ge=-20, le=50)
    window: Literal["open", "shut"]

class Heat(Action):
    action_type: ClassVar[str] = "heat"
    power: float = Field(ge=0, le=1)

class House(Connection):
    async def connect(self): pass
    def close(self): pass
    async def send(self, data):
        self.celsius = self.celsius + data["power"] - 0.4 if "power" in data else 10 + (data["seed"] or 0) % 20
    async def read(self):
        return {"observe_type": "room", "celsius": self.celsius, "window": "shut"}

class Thermostat(Env):
    REGISTER_OBSERVES, REGISTER_ACTIONS, connection_class = [Room], [Heat], House
    def reward(self, observe, action):
        return -abs(observe.celsius - 21) - action.power
"""
THERMOSTAT = (
    "env.id=room.py:Thermostat",
    "env.max_episode_steps=10",
    "algo.n_steps=16",
    "steps=256",
    "eval.episodes=3",
)


def evaluated(*words):
    assert evaluate.main([*words, "output=scored"]) == 0
    return summary_of("scored")


def test_every_seed_is_played_once_to_its_end_with_raw_rewards_and_frozen_statistics():
    summary = train(*DICE, "normalize=true", "eval.episodes=19", "eval.seed=50")
    model, statistics = (
        PPO.load("run/policy/model.zip"),
        archives.read(Path("run/policy/model.zip"))["statistics"]["observation"],
    )

    def act(observation):
        seen = np.clip((observation - statistics["mean"]) / np.sqrt(np.add(statistics["var"], 1e-8)), -10, 10)
        return model.predict(seen, deterministic=True)[0]

    expected = [play(Dice(played="box"), act, seed) for seed in range(50, 69)]
    assert statistics["count"] == pytest.approx(512 + 8, abs=0.01), "as in SB3, the first observations count too"
    assert summary["eval_rewards"] == pytest.approx(expected, abs=1e-4)
    margin = 2.1009 * np.std(expected, ddof=1) / np.sqrt(19)
    assert summary["eval_ci95"] == pytest.approx([np.mean(expected) - margin, np.mean(expected) + margin], abs=1e-3)
    assert play(Dice(played="box"), load_policy("run").act, 50) == pytest.approx(expected[0], abs=1e-4)


def test_the_confidence_interval_uses_students_t():
    assert [student_t95(freedom) for freedom in (1, 4, 99, 10**6)] == pytest.approx(
        [12.706, 2.776, 1.984, 1.960], abs=1e-3
    )


def test_periodic_evaluation_leaves_training_alone_and_keeps_the_best_with_its_own_statistics():
    falling = (*DICE, "normalize=true", "algo.learning_rate=0.05", "algo.gamma=0", "seed=3", "steps=1024")
    train(*falling, output="quiet")
    summary = train(*falling, "eval.every=128", "checkpoint.every_s=0", "checkpoint.keep=2")
    assert rows_of("run/episodes.csv") == rows_of("quiet/episodes.csv")
    scores = {int(row["time/total_timesteps"]): float(row["eval/mean_reward"]) for row in rows_of("run/progress.csv")}
    assert len(scores) == 8 and summary["best_mean_reward"] == max(scores.values())

    shutil.move("run", "moved elsewhere")
    best = evaluated("run=moved elsewhere", "policy=best")
    assert best["eval_mean_reward"] == pytest.approx(scores[best["steps"]]) == max(scores.values())
    assert evaluated("run=moved elsewhere")["eval_mean_reward"] == pytest.approx(summary["eval_mean_reward"])
    older, _ = sorted(Path("moved elsewhere/checkpoints").iterdir())
    for choice in (older, int(older.stem)):
        assert evaluated("run=moved elsewhere", f"policy={choice}", "video=false")["steps"] == int(older.stem)
    assert imageio.get_reader("scored/video-1024.mp4").get_data(0).shape == (16, 16, 3)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("policy=bset", "Did you mean best?"),
        ("policy=elsewhere/checkpoints/000000000128.zip", "has no policy"),
        ("algo.gamma=0.5", "algo.gamma cannot be changed"),
        ("env.kwargs.played=multi", "action space is MultiDiscrete"),
        ("output=run", "never overwritten"),
        ("polcy=best", "Did you mean policy?"),
    ],
)
def test_evaluate_refuses_what_it_cannot_do(override, expected):
    train(*DICE, "steps=128", "eval.episodes=1")
    with pytest.raises(GymwireError) as refusal:
        evaluate.main(["run=run", override])
    assert expected in str(refusal.value)


def test_borrowing_opens_no_other_connection_and_evaluate_takes_another_url(simulator, tmp_path):
    (tmp_path / "single.py").write_text(
        "from gymwire.envs import WebSocketConnection\n"
        "from gymwire.envs.examples.ledger import Ledger\n"
        "URLS = []\n"
        "class Counted(WebSocketConnection):\n"
        "    async def connect(self):\n"
        "        URLS.append(str(self))\n"
        "        await super().connect()\n"
        "class Single(Ledger):\n"
        "    connection_class = Counted\n"
    )
    first, second = simulator("ledger"), simulator("ledger")
    overrides = (
        "env.id=single:Single",
        f"env.connection.url={first}",
        "env.replicas=1",
        "algo.n_steps=32",
        "steps=128",
    )
    train(*overrides, "eval.every=32", "eval.borrow=true", "eval.episodes=2")
    assert {row["length"] for row in rows_of("run/episodes.csv")} == {"20"}, "an episode that was cut is not logged"
    assert evaluated("run=run", f"env.connection.url={second}")["eval_episodes"] == 2
    assert locate("single:URLS") == [first, second]


@pytest.mark.parametrize("wrappers", ["[]", "[{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:3}]"])
def test_a_loaded_policy_turns_messages_into_actions_as_in_training_without_pickle(tmp_path, monkeypatch, wrappers):
    (tmp_path / "room.py").write_text(ROOM)
    summary = train(*THERMOSTAT, "normalize=true", "algo.learning_rate=0.02", f"env.wrappers={wrappers}")
    sys.addaudithook(
        lambda event, about: seen.append(about) if seen is not None and event == "pickle.find_class" else None
    )
    seen = []
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    policy = load_policy(tmp_path / "run")
    assert seen == []
    pickle.loads(pickle.dumps(Path()))
    assert seen, "the hook sees unpickling"
    seen = None

    env = make(f"{tmp_path}/room.py:Thermostat", max_episode_steps=10)
    for seed, expected in enumerate(summary["eval_rewards"], 1_000_000):
        policy.reset()
        assert play(env, lambda _: policy.act(env.unwrapped.observe), seed) == pytest.approx(expected, abs=1e-4)
    assert type(policy.act(env.unwrapped.observe)).__name__ == "Heat"
    with pytest.raises(GymwireError, match="acts on a Room"):
        policy.act([3])
    with pytest.raises(GymwireError, match=r"Room\.window: Field required"):
        policy.act({"celsius": 3})
    actions = []
    for observe in (env.unwrapped.observe, env.unwrapped.observe.to_frame()):
        policy.reset()
        actions.append(policy.act(observe))
    assert actions[0] == actions[1]


def test_a_policy_is_refused_once_its_messages_have_changed(tmp_path):
    (tmp_path / "room.py").write_text(ROOM)
    train(*THERMOSTAT)
    changes = {
        ("le=50", "le=60"): "Room.celsius was `float ge=-20 le=50` and is now `float ge=-20 le=60`",
        ('"open", "shut"', '"shut", "open"'): "Room.window was",
        ("    power: float", "    fan: bool\n    power: float"): "Heat.fan stands where Heat.power was",
        ('    window: Literal["open", "shut"]', ""): "Room.window is gone",
        ('= "heat"', '= "warm"'): "action warm stands where action heat was",
    }
    for number, (change, expected) in enumerate(changes.items()):
        (tmp_path / f"room{number}.py").write_text(ROOM.replace(*change))
        with pytest.raises(GymwireError) as refusal:
            load_policy("run", env=locate(f"room{number}.py:Thermostat"))
        assert expected in str(refusal.value)
    with pytest.raises(GymwireError, match=r"Room\.celsius"):
        evaluate.main(["run=run", "env.id=room0.py:Thermostat"])


def test_plain_sb3_opens_policies_and_checkpoints_without_gymwire():
    noise = "algo.action_noise={_target_:stable_baselines3.common.noise.NormalActionNoise,sigma:0.1}"
    runs = {"PPO": ["algo.n_steps=8"], "A2C": [], "DQN": ["env.id=CartPole-v1"], "SAC": [], "TD3": [noise], "DDPG": []}
    actions = {}
    for name, overrides in runs.items():
        overrides += ["algo.learning_rate=lin_1e-3", "steps=128", "eval.episodes=0"]
        train("env.id=Pendulum-v1", f"algo={name.lower()}", *overrides, output=name)
        policy = load_policy(name)
        actions[name] = np.ravel(policy.act(np.ones(policy.model.observation_space.shape))).tolist()
    script = f"""
import glob, json, sys, warnings
import gymnasium, numpy, stable_baselines3, torch
sys.modules["gymwire"] = None
# On busy cores, more threads take minutes.
torch.set_num_threads(1)
warnings.simplefilter("error", UserWarning)
actions = {{}}
for name in {list(runs)}:
    env = gymnasium.make("CartPole-v1" if name == "DQN" else "Pendulum-v1")
    for file in (max(glob.glob(name + "/checkpoints/*")), name + "/policy/model.zip"):
        model = getattr(stable_baselines3, name).load(file, env)
    actions[name] = model.predict(numpy.ones(model.observation_space.shape), deterministic=True)[0].ravel().tolist()
    model.learning_starts = 0
    model.learn(8)
print(json.dumps(actions))
"""
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert all(theirs[name] == pytest.approx(actions[name], abs=1e-5) for name in runs)
