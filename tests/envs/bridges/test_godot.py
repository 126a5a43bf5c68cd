"""Real Godot games. The manual's recipe trains one too."""

import shutil
import threading
from pathlib import Path

import psutil
import pytest
from support import (
    ROOT,
    SHARED,
    callback,
    evaluated,
    free_port,
    is_listening,
    program,
    resumed,
    running,
    train,
    wait_until,
)
from toys import Spy

from gymwire.envs import GymwireError
from gymwire.train import load_policy
from gymwire.train.cli import run

pytestmark = pytest.mark.slow

SHORT = ("env=godot", "algo.n_steps=16", "algo.n_epochs=1", "eval.episodes=4")


def game(project=ROOT / "tests/godot"):
    """Godot writes into its project."""
    return f"{program('godot3-server')} --path {shutil.copytree(project, Path('game').absolute(), dirs_exist_ok=True)}"


def launched(*options):
    return f"env.launch={game()} --port=%port% {' '.join(options)}"


def test_a_game_started_by_hand_trains_and_is_scored_on_its_one_connection(shared_ray):
    port, command, codes = free_port(), game().split(), []

    def press_play():
        wait_until(lambda: is_listening(port))
        with running(*command, f"--port={port}") as process:
            codes.append(process.wait(200))

    editor = threading.Thread(target=press_play, daemon=True)
    editor.start()
    address = f"env.connection.url=tcp://127.0.0.1:{port}"
    summary = train(*SHORT, address, "env.replicas=2", "steps=1024", "eval.every=256", workers=2)
    editor.join(10)
    assert (summary["faults"], summary["eval_mean_length"], codes) == ({}, 10, [0])


class Crasher(Spy):
    def _on_rollout_start(self):
        super()._on_rollout_start()
        if len(self.weights) == 2:
            next(child for child in psutil.Process().children() if "godot" in child.name()).kill()


def test_a_launched_game_is_restarted_and_its_spaces_are_kept_with_the_run(capsys):
    summary = train(*SHORT, launched("--camera=1"), "steps=256", callback(f"{__name__}.Crasher"))
    assert summary["faults"].keys() >= {"dropped", "simulator"}
    assert Spy.last.model.observation_space["Observation/camera_2d"].shape == (1, 36, 36)
    assert Spy.last.steps[0]["infos"][0]["age"] == 1
    assert resumed("steps=320", "callbacks=[]")["finished"]
    assert evaluated("run=run")["eval_episodes"] == 4
    assert load_policy("run").act({"obs": [0, 1], "camera_2d": "7f" * 36 * 36}).push in range(3)
    with pytest.raises(GymwireError, match=r"messages have changed.*camera_2d was"):
        evaluated("run=run", launched())
    assert run("check", ["env=godot", launched()]) == 0
    assert "push: one of 0, 1, 2" in capsys.readouterr().out


def test_agents_whose_spaces_differ_are_refused():
    with pytest.raises(GymwireError, match=r"same action space.*agent 2 has"):
        train(*SHORT, launched("--odd_one=2"))


@pytest.mark.skipif(not SHARED.exists(), reason="needs a game with the plugin's own script")
def test_a_game_with_the_plugins_own_script_is_learned():
    launch = f"env.launch={game(SHARED / 'cases/godot')} --fixed-fps 2000 --port=%port% --agents=8"
    summary = train("env=godot", launch, "algo.n_steps=64", "steps=10000", "eval.episodes=16")
    # Random play scores about -26.
    assert summary["eval_mean_reward"] > -12 and not summary["faults"]
