"""Training worlds with many agents: the buffers hold each agent's real steps, and scores are by agent's episode."""

import contextlib
import io
import sys
from collections import Counter

import numpy as np
import pettingzoo
import pytest
import torch
from crowded import PlainLedger
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation
from gymnasium.wrappers.vector import DictInfoToList
from gymnasium.wrappers.vector import NormalizeObservation as VectorNormalizeObservation
from sabotage import check_replay_buffer, check_rollout_buffers, saboteur
from stable_baselines3.common.envs import BitFlippingEnv
from support import SHARED, evaluated, resumed, rows_of, train
from toy_envs import Gated
from toys import Spy, spy

from gymwire.envs import GymwireError
from gymwire.envs.examples.ledger import Entry
from gymwire.envs.recipe import recipe_for
from gymwire.train import load_policy
from gymwire.train.cli import run
from gymwire.workers import RayVecEnv
from gymwire.workers.hosts.base import Placement, PoolListener
from gymwire.workers.pool import Pool
from gymwire.workers.vec_env import PoolVecEnv
from gymwire.workers.worlds.scores import ScoreUnit
from gymwire.workers.worlds.spec import ReplicaSpec

pytestmark = pytest.mark.slow

LEDGERS = ("env.id=gymwire.envs.examples.crowds:Ledgers", "env.replicas=2")
CARS = ("env.id=crowded:Cars", "env.replicas=4")
PPO = ("algo.n_steps=32", "algo.batch_size=64", "algo.n_epochs=1")
DQN = ("algo=dqn", "algo.learning_starts=200", "algo.train_freq=8", "algo.buffer_size=100000")
FAULTY = ("ledger", "--agents", 4, "--listed", 0.6, "--drop", 0.01, "--garble", 0.005)


@pytest.mark.parametrize("pace", ["even", "free"])
@pytest.mark.parametrize("algo", ["ppo", "recurrent_ppo", "dqn"])
def test_the_ledger_has_no_wrong_row_under_faults(simulator, pace, algo):
    settings = (*DQN, "algo.n_steps=3") if algo == "dqn" else (f"algo={algo}", *PPO)
    url = f"env.connection.url={simulator(*FAULTY)}"
    summary = train(*LEDGERS, url, *settings, f"pace={pace}", "steps=2048", "eval.episodes=6", spy())
    assert Spy.last.model.n_envs == 8 and summary["faults"]
    if algo == "dqn":
        check_replay_buffer(Spy.last.model.replay_buffer, "free")
    else:
        assert check_rollout_buffers(Spy.last, "free") > 8
    assert {(row["length"], row["agent"]) for row in rows_of("run/episodes.csv")} == {("20", str(n)) for n in range(4)}
    assert (summary["eval_episodes"], summary["eval_mean_length"]) == (8, 20)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the independent simulator")
def test_the_independent_simulator_gets_one_action_from_each_agent_that_it_asks(simulator):
    url = simulator("ledger", "--agents", 4, "--listed", 0.5, program=[SHARED / "bin/simulator"])
    assert not train(*LEDGERS, f"env.connection.url={url}", *PPO, "steps=1024", spy())["faults"]
    check_rollout_buffers(Spy.last, "free")


def test_agents_that_come_and_go_repeat_from_a_seed_on_any_workers_and_outlive_one(shared_ray):
    weights = []
    for workers in (0, 2):
        train(*CARS, *PPO, "steps=1024", "normalize=true", "eval.episodes=5", output=f"on{workers}", workers=workers)
        weights.append(load_policy(f"on{workers}").model.policy.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert rows_of("on0/episodes.csv")[0]["agent"].startswith("'=car ")

    summary = train(*CARS, *PPO, "steps=1024", "eval.episodes=0", saboteur("worker", [4]), workers=2)
    assert summary["faults"] == {"worker": 1}
    check_rollout_buffers(Spy.last, "free")


def test_with_an_even_pace_each_world_gives_its_share_and_the_probabilities_are_those_that_acted():
    train(*CARS, *PPO, "algo.learning_rate=0.05", "steps=1280", "eval.episodes=0", spy())
    seen = Spy.last
    shares = Counter(info["replica"] for step in seen.steps for info in step["infos"])
    assert max(shares.values()) - min(shares.values()) < 40
    for number, buffer in enumerate(seen.rollouts):
        errors = []
        for weights in seen.weights[max(number - 1, 0) : number + 1]:
            seen.model.policy.load_state_dict(weights)
            arrays = buffer.observations.reshape(-1, 3), buffer.actions.ravel()
            log_probs = seen.model.policy.evaluate_actions(*map(torch.tensor, arrays))[1]
            errors.append(np.abs(log_probs.detach().numpy() - buffer.log_probs.ravel()))
        assert np.min(errors, 0).max() < 1e-3


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_fills_a_replay_buffer_with_real_steps(mode):
    env = "env.id=crowded:vector", f"env.kwargs.mode={mode}", "env.replicas=2"
    train(*env, *DQN, "steps=600", "eval.episodes=0", spy())
    check_replay_buffer(Spy.last.model.replay_buffer, "free")


def test_a_run_with_wrappers_is_scored_in_the_worlds_units_resumed_evaluated_and_loaded(simulator, capsys):
    url = f"env.connection.url={simulator('ledger', '--agents', 3)}"
    wrappers = "env.wrappers=[{_target_:gymnasium.wrappers.ClipReward,max_reward:0}]", "env.max_episode_steps=10"
    train(*LEDGERS, url, *wrappers, *DQN, "steps=300", "eval.episodes=4", "eval.every=100")
    summary = resumed("steps=500", f"env.connection.url={simulator('ledger', '--agents', 5)}")
    assert "each replica counts for 3 agents, so SB3 sees 6 envs" in capsys.readouterr().out.partition("Resuming")[2]
    assert (summary["eval_mean_length"], summary["eval_mean_wrapped_reward"]) == (10, 0)
    assert all(float(row["reward"]) > 0.4 and row["length"] == "10" for row in rows_of("run/episodes.csv"))
    assert evaluated("run=run", "eval.episodes=7")["eval_episodes"] == 10
    assert load_policy("run").act(Entry(episode=0, step=0, last=0)).choice in range(4)


def test_only_each_agents_first_episode_is_scored_however_short_the_others_are():
    summary = train("env.id=crowded:Race", "env.replicas=1", *PPO, "steps=96", "eval.episodes=5")
    assert summary["eval_rewards"] == [1, 2, 3, 1, 2, 3]
    assert evaluated("run=run", "eval.episodes=1")["eval_rewards"] == [1, 2, 3]


def test_a_world_with_fewer_agents_than_in_training_plays_more_seeds():
    train("env.id=crowded:vector", "env.kwargs.count=8", "env.replicas=1", *PPO, "steps=256", "eval.episodes=0")
    assert evaluated("run=run", "env.kwargs.count=1", "eval.episodes=9")["eval_episodes"] == 9


def flipping():
    return SyncVectorEnv([lambda: BitFlippingEnv(3, max_steps=3)] * 2)


def gated():
    return DictInfoToList(SyncVectorEnv([Gated] * 2, autoreset_mode="SameStep"))


def normalised(inside):
    envs = SyncVectorEnv([lambda: NormalizeObservation(PlainLedger()) if inside else PlainLedger()])
    return envs if inside else VectorNormalizeObservation(envs)


def test_the_envs_of_a_vector_env_are_asked_for_rewards_masks_and_attributes():
    her = "algo.replay_buffer_class=stable_baselines3.HerReplayBuffer"
    train(f"env.id={__name__}:flipping", "env.replicas=1", *DQN, her, "steps=300", output="her")
    train(f"env.id={__name__}:gated", "env.replicas=1", "algo=maskable_ppo", *PPO, "steps=64", output="masked")
    with contextlib.closing(
        Pool(ReplicaSpec(recipe_for("crowded:vector"), (0,)), 2, Placement(count=0), PoolListener())
    ) as pool:
        pool.begin()
        pool.agents = 3
        env = PoolVecEnv(pool, ScoreUnit())
        env.set_attr("level", 4, 5)
        assert env.get_attr("level", [3, 5]) == [4, 4] and not env.has_attr("level")
        assert [entry[0] for entry in env.get_attr("entry")] == pool.observe()[:, 0].tolist()


@pytest.mark.parametrize("inside", [True, False])
def test_a_vector_env_that_normalises_its_observations_is_refused(inside):
    with pytest.raises(GymwireError, match="NormalizeObservation learns from the observations"):
        train(f"env.id={__name__}:normalised", f"env.kwargs.inside={inside}")


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    "env",
    [
        ("env=cartpole_crowd",),
        ("env.id=gymnasium:make_vec", "env.kwargs.id=CartPole-v1", "env.kwargs.num_envs=16", "env.replicas=1"),
        ("env.id=envpool:make_gymnasium", "env.kwargs.task_id=CartPole-v1", "env.kwargs.num_envs=8", "env.replicas=2"),
    ],
)
def test_the_poles_are_balanced(env):
    summary = train(*env, "algo.n_steps=64", "algo.batch_size=256", "algo.learning_rate=2e-3", "steps=10000")
    # A random policy holds a pole for about 22 steps.
    assert summary["eval_mean_reward"] > 100


def test_self_play_in_pettingzoos_tic_tac_toe_beats_a_random_player():
    env = "env.id=pettingzoo:make", "env.kwargs.env_type=aec", "env.kwargs.id=classic/tictactoe-v3"
    settings = "algo.n_steps=128", "algo.batch_size=256", "algo.learning_rate=3e-3"
    train(*env, "algo=maskable_ppo", *settings, "steps=12000", "eval.episodes=2")
    # An illegal move would pay its player -1 and the other 0.
    assert abs(sum(float(row["reward"]) for row in rows_of("run/episodes.csv"))) <= 8
    policy, game, rng, total = (
        load_policy("run"),
        pettingzoo.make("aec", "classic/tictactoe-v3"),
        np.random.default_rng(0),
        0,
    )
    for number in range(200):
        game.reset()
        ours = game.agents[number % 2]
        for agent in game.agent_iter():
            observation, reward, is_over, *_ = game.last()
            total, mask = total + reward * (agent == ours), observation["action_mask"]
            game.step(
                None if is_over else policy.act(observation, mask) if agent == ours else rng.choice(mask.nonzero()[0])
            )
    # Against an equal, 200 games end within about 13 of nothing.
    assert total > 60


def test_check_and_play_take_many_agents(capsys, monkeypatch):
    assert run("check", ["env=cartpole_crowd"]) == 0
    assert "Episode 3 of agent 0, one of 8: reward" in capsys.readouterr().out
    monkeypatch.setattr(sys, "stdin", io.StringIO("1\n2\n3\n" * 100))
    assert run("play", list(CARS)) == 0
    assert "=car 0: Entry(" in (output := capsys.readouterr().out) and "The episode of =car 0" in output


def test_what_needs_lock_step_is_refused_before_connecting():
    with pytest.raises(GymwireError, match=r"A world with many agents cannot be trained by .*optimize_memory_usage"):
        saving = "algo.optimize_memory_usage=true", "algo.replay_buffer_kwargs.handle_timeout_termination=false"
        train(*LEDGERS, "env.connection.url=ws://127.0.0.1:1", *DQN, *saving)
    with pytest.raises(GymwireError, match="cannot be stepped as a VecEnv"):
        RayVecEnv("crowded:Race", 1, 0)
