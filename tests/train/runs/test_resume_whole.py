"""A resume loses no replay buffer in silence, and continues logs that people have saved again."""

import copy
import csv
import shutil
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from guessing import BRIEFLY, GUESS
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from support import ROOT, callback, evaluated, resumed, rows_of, summary_of, train
from toys import Spy, spy

from gymwire.envs import GymwireError
from gymwire.train import load_policy

pytestmark = pytest.mark.slow

DQN = ("algo=dqn", "algo.buffer_size=400", "env.replicas=2", "steps=152", "eval.episodes=0")
LOGS = ("episodes.csv", "faults.csv", "progress.csv")


class Prioritised(ReplayBuffer):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.priorities, self.added = np.zeros(self.buffer_size), 0

    def add(self, *transition):
        self.added += 1
        self.priorities[self.pos] = self.added
        super().add(*transition)


class Locked(ReplayBuffer):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.lock = threading.Lock()


def bits():
    return BitFlippingEnv(6)


class First(Spy):
    def _on_training_start(self):
        self.buffer = copy.deepcopy(vars(self.model.replay_buffer) | {"env": None, "lock": None})


@pytest.mark.parametrize(
    ("overrides", "more"),
    [
        ((GUESS, "algo.replay_buffer_kwargs.handle_timeout_termination=false"), ()),
        ((GUESS, "algo.replay_buffer_kwargs.handle_timeout_termination=false", "algo.optimize_memory_usage=true"), ()),
        ((GUESS, f"algo.replay_buffer_class={__name__}.Prioritised"), ("priorities", "added")),
        ((f"env.id={__name__}:bits", "algo.replay_buffer_class=stable_baselines3.HerReplayBuffer"), ()),
    ],
    ids=["no timeouts", "shared memory", "subclass", "her"],
)
def test_a_buffer_of_another_kind_comes_back(overrides, more):
    train(*DQN, *overrides, spy())
    before = vars(Spy.last.model.replay_buffer)
    resumed("steps=200", callback(f"{__name__}.First"))
    for name in ("pos", "observations", "actions", "rewards", *more):
        np.testing.assert_equal(Spy.last.buffer[name], before[name])
    assert Spy.last.model.learning_starts == 100
    if "ep_length" in before:
        assert Spy.last.buffer["ep_length"][:76].all(), "the episodes that were cut can be sampled too"


def test_a_buffer_that_cannot_be_stored_is_named(capsys):
    train(*DQN, GUESS, f"algo.replay_buffer_class={__name__}.Locked")
    resumed("steps=200", spy())
    assert "does not hold the Locked" in capsys.readouterr().err
    assert (Spy.last.model.replay_buffer.size(), Spy.last.model.learning_starts) == (24, 252)


class Drops(gymnasium.Wrapper):
    def step(self, action):
        if self.np_random.random() < 0.02:
            raise ConnectionResetError('a "reason",\nin two lines')
        return super().step(action)


def quoted(text):
    lines = csv.reader(text.splitlines(keepends=True))
    return "".join(",".join('"{}"'.format(cell.replace('"', '""')) for cell in line) + "\n" for line in lines)


SAVES = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "empty lines": lambda text: (text + "\n,,,\n").encode(),
    "quoted": lambda text: quoted(text).encode(),
}


@pytest.mark.parametrize("save", SAVES)
def test_logs_that_were_saved_again_go_on_as_clean_ones_do(save):
    train(GUESS, *BRIEFLY, "env.blocking=true", "env.replicas=1", f"env.wrappers=[{__name__}.Drops]", "eval.episodes=0")
    shutil.copytree("run", "clean")
    for name in LOGS:
        Path("run", name).write_bytes(SAVES[save](Path("run", name).read_text()))
    assert resumed("steps=512")["faults"] == resumed("steps=512", run="clean")["faults"] != {}
    for name in LOGS:
        ours, clean = (
            [
                {key: value.replace("\r", "") for key, value in row.items() if "time/" not in key}
                for row in rows_of(f"{folder}/{name}")
            ]
            for folder in ("run", "clean")
        )
        assert ours == clean != []


@pytest.mark.parametrize("save", [lambda text: text.replace(",", ";").encode(), lambda text: text.encode("utf-16")])
def test_a_log_that_cannot_be_continued_is_named_and_left_alone(save):
    train(GUESS, *BRIEFLY)
    Path("run/episodes.csv").write_bytes(save(Path("run/episodes.csv").read_text()))
    before = {file: file.read_bytes() for file in Path("run").rglob("[!.]*") if file.is_file()}
    with pytest.raises(GymwireError, match=r"episodes\.csv.*comma-separated UTF-8"):
        resumed("steps=512")
    assert before == {file: file.read_bytes() for file in Path("run").rglob("[!.]*") if file.is_file()}


def test_the_logs_of_format_1_go_on_after_crlf_too():
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", "run")
    episodes = rows_of("run/episodes.csv")
    Path("run/episodes.csv").write_bytes(SAVES["crlf"](Path("run/episodes.csv").read_text()))
    resumed("steps=400")
    rows = rows_of("run/episodes.csv")
    assert rows[: len(episodes)] == episodes != rows and all(None not in (*row, *row.values()) for row in rows)


def test_a_damaged_best_policy_does_not_stop_a_resume(capsys):
    train(GUESS, *BRIEFLY)
    Path("run/best/model.zip").write_bytes(b"")
    assert resumed("steps=512")["best_mean_reward"] == evaluated("run=run", "policy=best")["eval_mean_reward"]
    assert "Cannot load" in capsys.readouterr().err


def test_a_run_of_format_2_opens_whole():
    """The fixture is never made again. Its network holds a matrix that no seed brings back."""
    shutil.copytree(ROOT / "tests/fixtures/run-format-2", "run")
    stored, episodes = summary_of("run"), rows_of("run/episodes.csv")
    assert evaluated("run=run")["eval_rewards"] == stored["eval_rewards"]
    assert evaluated("run=run", "policy=best")["eval_mean_reward"] == stored["best_mean_reward"]
    assert load_policy("run").model.get_vec_normalize_env().obs_rms.count == pytest.approx(258)
    assert resumed("steps=320", spy())["best_mean_reward"] >= stored["best_mean_reward"]
    assert Spy.last.model.replay_buffer.size() == 160 and Spy.last.model.replay_buffer.rewards[:160].all()
    assert rows_of("run/episodes.csv")[: len(episodes)] == episodes
