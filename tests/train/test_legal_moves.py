"""No illegal action is ever sent. Each env here fails on one."""

import io
import random
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support import evaluated, resumed, train
from toy_envs import Dice, Gated
from toys import Spy, spy

from gymwire.envs import GymwireError, IllegalAction
from gymwire.envs.examples.tictactoe import Board, Mark, TicTacToe, world
from gymwire.train import load_policy
from gymwire.train.cli import run
from gymwire.train.cli.arguments import read_arguments

pytestmark = pytest.mark.slow

BRIEFLY = ("algo.n_steps=16", "algo.n_epochs=1", "steps=256", "eval.episodes=8")
MASKED = ("algo=maskable_ppo", *BRIEFLY)


def game_against_chance(policy, seed):
    game = world(random.Random(seed))
    frame = next(game)
    while not frame.get("terminated"):
        frame = game.send(policy.act(Board.model_validate(frame)).to_frame())
    return frame["reward"]


@pytest.mark.usefixtures("shared_ray")
def test_the_board_game_learns_to_beat_a_random_opponent():
    summary = train("experiment=maskable_ppo_tictactoe", workers=2)
    assert summary["eval_mean_reward"] > 0.6 and not summary["faults"] and summary["acting"] == "traced"
    assert evaluated("run=run")["eval_rewards"] == summary["eval_rewards"]
    policy = load_policy("run")
    assert [game_against_chance(policy, 1_000_000 + at) for at in range(200)] == summary["eval_rewards"]


def test_an_env_with_legal_actions_gets_masked_ppo_unless_another_is_named(tmp_path):
    def algo(*words):
        return read_arguments(["env=tictactoe", *words]).configs()[0].settings.algo

    assert algo("algo.gamma=0.5") == {"_target_": "sb3_contrib.MaskablePPO", "gamma": 0.5}
    for name in ("ppo", "dqn", "recurrent_ppo"):
        with pytest.raises(GymwireError, match=r"cannot keep to TicTacToe\.legal_actions"):
            train("env=tictactoe", f"algo={name}")
    assert not list(tmp_path.iterdir())


class Blocked(TicTacToe):
    """Never marks the cell that its settings name."""

    def __init__(self, connection_info=None, cell=None):
        super().__init__(connection_info)
        self.blocked = Mark(row=cell // 3, column=cell % 3)

    def legal_actions(self, observe):
        legal = super().legal_actions(observe)
        return [mark for mark in legal if mark != self.blocked] or legal


def test_a_loaded_policy_asks_an_env_that_has_the_runs_settings():
    wrappers = "env.wrappers=[{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:2}]"
    train("env=tictactoe", f"env.id={__name__}:Blocked", "env.kwargs.cell=4", wrappers, *BRIEFLY)
    assert not resumed("steps=384")["faults"]
    policy = load_policy("run")
    for free in (0, 2, 7):
        cells = ["" if at in (4, free) else "o" for at in range(9)]
        assert policy.act(Board(cells=cells)) == Mark(row=free // 3, column=free % 3)
    with pytest.raises(GymwireError, match=r"legal_actions leaves no action for Board\(cells=\['x', 'x'"):
        policy.act(Board(cells=["x"] * 9))


@pytest.mark.parametrize(
    ("played", "by", "more"),
    [
        ("discrete", "method", ["env.blocking=true"]),
        ("multi", "nested", ["normalize=true"]),
        ("binary", "info", []),
        ("multi", "info", ["algo=toys:OwnMaskablePPO"]),
    ],
)
def test_a_plain_envs_mask_holds_in_training_evaluation_video_and_a_loaded_policy(played, by, more):
    summary = train(
        "env.id=toy_envs:Gated", f"env.kwargs={{played:{played},by:{by}}}", *MASKED, "eval.every=128", *more
    )
    assert run("evaluate", ["run=run", "output=scored"]) == 0 and Path("scored/video-256.mp4").stat().st_size
    policy, env = load_policy("run"), Gated(played=played, by=by)
    for seed, score in enumerate(summary["eval_rewards"], 1_000_000):
        (observation, info), total, endings = env.reset(seed=seed), 0, []
        while not any(endings):
            mask = env.action_masks() if by == "method" else info["action_mask"]
            observation, reward, *endings, info = env.step(policy.act(observation, mask))
            total += reward
        assert total == pytest.approx(score)
    with pytest.raises(GymwireError, match=r"act\(observation, mask\)"):
        policy.act(observation)


class Nested(Dice):
    """Its actions need packing, and one of their choices has a single value."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Dict(a=spaces.Discrete(3, start=5), b=spaces.Discrete(1), c=spaces.Discrete(2))

    def action_masks(self):
        return {"c": [False, True], "b": [True], "a": np.arange(3) == self.age % 3}

    def step(self, action):
        assert action == {"a": 5 + self.age % 3, "b": 0, "c": 1}
        self.age += 1
        return self.observation_space.sample(), 1.0, self.age == 5, False, {}


def test_a_mask_follows_actions_that_are_packed():
    assert train(f"env.id={__name__}:Nested", *MASKED)["eval_mean_reward"] == 5


def test_taxi_never_gets_an_action_that_its_info_rules_out(capsys):
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    summary = train(f"env.id={taxi}", *MASKED, spy())
    # An illegal pick-up or drop-off costs 10.
    assert min(step["rewards"].min() for step in Spy.last.steps) == -1 and min(summary["eval_rewards"]) >= -200
    train(f"env.id={taxi}", *BRIEFLY, output="unmasked")
    assert "PPO ignores the env's action mask. With algo=maskable_ppo" in capsys.readouterr().err


class Flawed(Dice):
    stepped_without_a_mask = False

    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def action_masks(self):
        return self.mask if self.age == 2 else [1, 1, 1]

    def step(self, action):
        Flawed.stepped_without_a_mask |= self.age == 2
        return super().step(action)


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        (["env.id=toy_envs:Dice"], "the env does not say"),
        ([f"env.id={__name__}:Flawed", "env.kwargs.mask=[0,0,0]"], "leaves no action for the observation array"),
        ([f"env.id={__name__}:Flawed", "env.kwargs.mask=[1,1]"], "It needs 3 flags"),
        ([f"env.id={__name__}:Flawed", "env.kwargs.mask=[0,1,2]"], "It needs 3 flags"),
    ],
)
def test_a_mask_that_is_missing_or_wrong_is_named_by_train_and_check(env, complaint, capsys):
    Flawed.stepped_without_a_mask = False
    with pytest.raises(GymwireError, match=complaint):
        train(*env, *MASKED)
    assert run("check", [*env, *MASKED]) == 1 and complaint in capsys.readouterr().out
    assert not Flawed.stepped_without_a_mask
    assert run("check", env) == 0


@pytest.mark.parametrize(
    "env", [["env=tictactoe"], ["env.id=toy_envs:Gated"], ["env.id=toy_envs:Gated", "env.kwargs.by=info"]]
)
def test_check_plays_only_legal_actions(env):
    assert run("check", env) == 0


def test_play_lists_the_legal_actions_and_sends_no_other(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("row=1 column=1\n" * 2))
    assert run("play", ["env=tictactoe"]) == 0
    output = capsys.readouterr().out
    assert "Legal: Mark(row=" in output and "Mark(row=1, column=1) is not legal now." in output


class Otherwise(Dice):
    def action_masks(self, player):
        raise AssertionError


def test_a_method_that_only_shares_the_name_is_no_mask():
    assert train(f"env.id={__name__}:Otherwise", *BRIEFLY)["steps"] == 256


@pytest.mark.parametrize("by", ["method", "info"])
def test_a_wrapper_that_repeats_an_action_is_stopped_before_an_illegal_one_is_sent(by):
    skipping = "env.wrappers=[{_target_:gymnasium.wrappers.MaxAndSkipObservation,skip:2}]"
    with pytest.raises(IllegalAction, match="A wrapper that repeats or changes actions"):
        train("env.id=toy_envs:Gated", f"env.kwargs.by={by}", skipping, *MASKED)


class Remembering(TicTacToe):
    async def exchange(self, request):
        frame = await super().exchange(request)
        self.latest = Board.model_validate(frame)
        return frame

    def legal_actions(self, observe):
        return super().legal_actions(getattr(self, "latest", Board(cells=[""] * 9)))


def test_a_loaded_policy_does_not_ask_an_env_whose_answer_depends_on_the_episode():
    train("env=tictactoe", f"env.id={__name__}:Remembering", *BRIEFLY)
    policy, board = load_policy("run"), Board(cells=["o"] * 8 + [""])
    with pytest.raises(GymwireError, match="depended on more than the message"):
        policy.act(board)
    assert policy.act(board, [Mark(row=2, column=2)]) == Mark(row=2, column=2)


class LastOnly(gymnasium.Wrapper):
    def action_masks(self):
        return np.arange(9) == np.flatnonzero(self.env.get_wrapper_attr("action_masks")())[-1]


def test_a_wrappers_narrower_mask_holds_in_a_loaded_policy():
    train("env=tictactoe", f"env.wrappers=[{__name__}.LastOnly]", *BRIEFLY)
    for last in (1, 5, 8):
        cells = ["" if at <= last else "o" for at in range(9)]
        assert load_policy("run").act(Board(cells=cells)) == Mark(row=last // 3, column=last % 3)
