"""Scores are in the env's own units, and no column or best score mixes them with the wrappers'."""

import contextlib
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from guessing import BRIEFLY, GUESS, Bonus, CoinServer, Guess, Lives
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from support import ROOT, callback, evaluated, resumed, rows_of, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Spy, spy

from gymwire.train import load_policy
from gymwire.train.runs.saved import archives
from gymwire.workers import RayVecEnv

pytestmark = pytest.mark.slow

LIVES = (GUESS, "env.kwargs.pay=5", "env.wrappers=[guessing.Lives]", *BRIEFLY)
MONITORS = ["stable_baselines3.common.monitor.Monitor", "gymnasium.wrappers.RecordEpisodeStatistics"]


def column(file, name):
    return [float(row[name]) for row in rows_of(f"run/{file}.csv") if row.get(name)]


def curve(tag):
    return [event.value for event in EventAccumulator("run").Reload().Scalars(tag)]


@pytest.mark.parametrize("more", [(), ("env.blocking=true",), ("algo=a2c", "~algo.batch_size", "~algo.n_epochs")])
def test_whole_games_are_scored_in_the_games_points_as_sb3_scores_them(more):
    summary = train(*LIVES, "steps=768", "eval.every=256", *more, spy())
    assert set(column("episodes", "length")) == {20} and summary["eval_mean_length"] == 20
    assert column("episodes", "reward") == [5 * total for total in column("episodes", "wrapped_reward")]
    assert column("progress", "rollout/ep_rew_mean")[-1] == pytest.approx(np.mean(column("episodes", "reward")))
    for key in ("rollout/ep_{}rew_mean", "eval/mean_{}reward"):
        own, wrapped = (column("progress", key.format(part)) for part in ("", "wrapped_"))
        assert own and own == pytest.approx([5 * total for total in wrapped])
    assert summary["eval_mean_reward"] == 5 * summary["eval_mean_wrapped_reward"]
    assert archives.read(Path("run/best/model.zip"))["score"] == max(column("progress", "eval/mean_reward"))
    entries = [info["episode"]["r"] for step in Spy.last.steps for info in step["infos"] if "episode" in info]
    assert entries == column("episodes", "reward")

    for seed, ours in enumerate(summary["eval_rewards"], 1_000_000):
        env = make_vec_env(Guess, seed=seed, env_kwargs={"pay": 5}, wrapper_class=Lives)
        assert evaluate_policy(load_policy("run").model, env, 1)[0] == ours
    assert evaluated("run=run")["eval_rewards"] == summary["eval_rewards"]


def test_a_lock_step_run_scores_whole_games_too():
    summary = train(*LIVES, "algo=toys:OwnPPO")
    assert (
        set(column("episodes", "length")) == {20}
        and summary["eval_mean_reward"] == 5 * summary["eval_mean_wrapped_reward"]
    )


def test_an_off_policy_algorithm_counts_the_episodes_that_it_sees():
    train(*LIVES[:3], "algo=dqn", "env.replicas=1", "steps=40", "eval.episodes=0", spy())
    assert Spy.last.model._episode_num == 8 and len(rows_of("run/episodes.csv")) == 2


@pytest.mark.parametrize("monitor", MONITORS)
def test_a_monitor_among_the_wrappers_marks_the_place(monitor):
    outside = train(*LIVES, f"env.wrappers=[guessing.Lives,{monitor}]", output="outside")
    assert outside["eval_mean_length"] == 5 and "eval_mean_wrapped_reward" not in outside
    assert {(row["length"], len(row)) for row in rows_of("outside/episodes.csv")} == {("5", 5)}
    between = train(*LIVES, f"env.wrappers=[guessing.Bonus,{monitor},guessing.Lives]")
    assert (
        between["eval_mean_length"] == 20 and between["eval_mean_reward"] > 2000 > between["eval_mean_wrapped_reward"]
    )


def test_an_episode_that_a_wrapper_ends_and_resets_is_the_envs_episode():
    limit = "{_target_:gymnasium.wrappers.TimeLimit,max_episode_steps:8}"
    summary = train(GUESS, *BRIEFLY, f"env.wrappers=[guessing.Bonus,{limit}]")
    assert column("episodes", "length") == [8] * 32 and summary["eval_mean_length"] == 8
    assert summary["eval_mean_wrapped_reward"] == summary["eval_mean_reward"] + 800
    assert summary["eval_endless_episodes"] == 0


def test_a_fault_in_the_middle_of_a_game_starts_a_new_game():
    with CoinServer() as server:
        server.drops = lambda steps: steps % 67 == 0
        summary = train(*server.overrides, *BRIEFLY, "env.replicas=1", "env.wrappers=[guessing.Lives]")
    assert summary["faults"]["dropped"] > 3 and summary["eval_mean_length"] == 20
    assert set(column("episodes", "length")) == {20}


def test_if_the_env_pays_nothing_the_wrappers_reward_is_the_score():
    summary = train(GUESS, "env.kwargs.pay=0", "env.wrappers=[guessing.Bonus]", *BRIEFLY)
    assert (
        summary["eval_mean_reward"] == summary["best_mean_reward"] == evaluated("run=run")["eval_mean_reward"] == 2000
    )
    assert set(column("episodes", "reward")) == {2000} and summary["scores_are"] == "the wrappers' reward"


SPARSE = (GUESS, "env.kwargs.pays_from=100", "env.wrappers=[guessing.Bonus]", *BRIEFLY, "eval.every=256")


def assert_all_in_own_units(summary):
    own, wrapped = column("episodes", "reward"), column("episodes", "wrapped_reward")
    assert own[0] == 0 < own[-1] and wrapped == [2000 + total for total in own]
    for key in ("rollout/ep_rew_mean", "eval/mean_reward"):
        assert max(column("progress", key)) <= 20 and curve(key) == pytest.approx(column("progress", key))
    assert set(column("progress", "eval/mean_wrapped_reward")) == {2000}
    assert summary["best_mean_reward"] == summary["eval_mean_reward"] == 0


def test_a_sparse_env_that_pays_at_last_has_all_its_scores_in_its_own_units():
    assert_all_in_own_units(train(*SPARSE, "steps=1280"))
    # The evaluation's new envs pay nothing, but the run knows that they can.
    assert evaluated("run=run")["eval_mean_reward"] == 0


def test_that_holds_when_the_run_goes_back_to_a_checkpoint_from_before_it_paid():
    train(*SPARSE)
    resumed("steps=1536")
    Path("run/checkpoints/000000001536.zip").unlink()
    assert_all_in_own_units(resumed("steps=1536"))


def test_a_best_score_on_other_terms_is_measured_again(capsys):
    first = train(GUESS, *BRIEFLY, "env.kwargs.pay=100")["best_mean_reward"]
    summary = resumed("steps=512", "env.kwargs.pay=1", callback("toys.Idle"))
    assert f"it scores {first / 100:.2f}" in capsys.readouterr().out
    assert summary["best_mean_reward"] == max(first / 100, summary["eval_mean_reward"])
    assert evaluated("run=run", "policy=best")["eval_mean_reward"] == summary["best_mean_reward"]


def test_a_wrapped_run_of_format_1_goes_on_in_the_envs_units_and_keeps_its_old_figures():
    shutil.copytree(ROOT / "tests/fixtures/run-format-1-wrapped", "run")
    old = column("episodes", "reward")
    own = evaluated("run=run", "policy=best")["eval_mean_reward"]
    summary = resumed("steps=512")
    assert min(old) > 2000 and own <= summary["best_mean_reward"] <= 20
    assert column("episodes", "wrapped_reward")[: len(old)] == old
    assert 0 < max(column("episodes", "reward")) <= 20 and max(column("progress", "rollout/ep_rew_mean")) <= 20
    assert np.nanmax(curve("eval/mean_reward")) <= 20


class Turns(Guess):
    """Calls its own methods: `step` for an opponent's move, and `reset` at the end."""

    def step(self, action, is_ours=True):
        if is_ours:
            return self.step(action, is_ours=False)
        observation, _, ended, *_ = super().step(action)
        return self.reset()[0] if ended else observation, 10.0 * ended, ended, False, {}


def relimited(env):
    return Bonus(gymnasium.wrappers.TimeLimit(env.unwrapped, 7))


class Levels(gymnasium.Wrapper):
    def reset(self, **keywords):
        self.env = Turns()
        return super().reset(**keywords)


@pytest.mark.parametrize(
    ("env", "wrapper", "reward", "length"),
    [
        (f"{__name__}:Turns", "guessing.Bonus", 10, 20),
        ("CartPole-v1", f"{__name__}.relimited", 7, 7),
        ("guessing:Guess", f"{__name__}.Levels", 10, 20),
    ],
)
def test_envs_that_call_themselves_and_wrappers_that_go_around_them_are_measured_once(env, wrapper, reward, length):
    summary = train(f"env.id={env}", f"env.wrappers=[{wrapper}]", *BRIEFLY)
    assert (summary["eval_mean_reward"], summary["eval_mean_length"]) == (reward, length)
    assert set(zip(column("episodes", "reward"), column("episodes", "length"), strict=True)) == {(reward, length)}


def test_no_evaluation_empties_a_monitors_file():
    train(GUESS, *BRIEFLY, "env.replicas=1", f"env.wrappers=[{{_target_:{MONITORS[0]},filename:seen}}]")
    evaluated("run=run")
    assert len(Path("seen.monitor.csv").read_text().splitlines()) == 2 + len(rows_of("run/episodes.csv")) == 14


def episode_entries(env, steps):
    with contextlib.closing(env):
        env.reset()
        infos = [info for _ in range(steps) for info in env.step(np.ones(env.num_envs, int))[3]]
    return [info["episode"] for info in infos if "episode" in info]


def test_ray_vec_env_reports_the_episodes_that_sb3s_make_vec_env_does():
    ours = episode_entries(RayVecEnv(Guess, 3, 0, seed=4, kwargs={"pay": 5}, wrappers=[Lives]), 45)
    stock = episode_entries(make_vec_env(Guess, 3, seed=4, env_kwargs={"pay": 5}, wrapper_class=Lives), 45)
    assert len(ours) == 6 and [(e["r"], e["l"]) for e in ours] == [(e["r"], e["l"]) for e in stock]
    assert all(entry["r"] == 5 * entry["wrapped_r"] for entry in ours)


def test_ray_vec_env_never_leaves_sb3_with_a_mixed_mean():
    with contextlib.closing(RayVecEnv(Guess, 1, 0, kwargs={"pays_from": 50}, wrappers=[Bonus])) as env:
        model = PPO("MlpPolicy", env, n_steps=40, batch_size=40, n_epochs=1, seed=0).learn(40)
        assert [entry["r"] for entry in model.ep_info_buffer] == [2000, 2000]
        assert max(entry["r"] for entry in model.learn(40, reset_num_timesteps=False).ep_info_buffer) <= 20


def test_a_wrapper_still_reaches_the_attributes_of_the_env_inside_it():
    class Peeks(gymnasium.RewardWrapper):
        def reward(self, reward):
            return self.env.age

    assert episode_entries(RayVecEnv(Guess, 1, 0, wrappers=[Peeks]), 20)[0]["wrapped_r"] == 210
