"""Replicas that share a world are found out before anything is trained or scored."""

import os
from pathlib import Path

import numpy as np
import pytest
import yaml
from guessing import BRIEFLY, CoinServer, Guess
from support import evaluated, resumed, rows_of, train
from toys import Spy, spy

from gymwire.envs import GymwireError
from gymwire.train.cli import run


def replicas_of_run():
    stored = yaml.safe_load(Path("run/config.yaml").read_text())["env"]["replicas"]
    assert {int(row["replica"]) for row in rows_of("run/episodes.csv")} == set(range(stored))
    return stored


@pytest.mark.parametrize(
    ("more", "workers"),
    [
        ((), 0),
        (("env.replicas=2",), 0),
        (("env.wrappers=[guessing.Lives,{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:3}]",), 0),
        pytest.param(("env.replicas=2",), 2, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_simulator_with_one_world_is_refused(more, workers, request):
    if workers:
        request.getfixturevalue("shared_ray")
    with CoinServer(shares="world") as server, pytest.raises(GymwireError, match=r"share a world.*env\.replicas=1"):
        train(*server.overrides, *BRIEFLY, *more, workers=workers)
    assert not os.listdir()


def test_evaluate_refuses_it_too_unless_there_is_one_replica():
    with CoinServer() as sound, CoinServer(shares="world") as shared:
        rewards = train(*sound.overrides, *BRIEFLY)["eval_rewards"]
        assert replicas_of_run() == 8
        with pytest.raises(GymwireError, match="share a world"):
            evaluated("run=run", shared.overrides[1])
        assert evaluated("run=run", shared.overrides[1], "env.replicas=1")["eval_rewards"] == rewards


def test_a_list_of_addresses_that_starts_over_is_refused_too():
    with CoinServer(shares="world") as first, CoinServer(shares="world") as second:
        ports = f"env.connection.port=[{first.server_address[1]},{second.server_address[1]}]"
        assert train(first.overrides[0], ports, *BRIEFLY, "env.replicas=2")["faults"] == {}
        with pytest.raises(GymwireError, match="share a world"):
            train(first.overrides[0], ports, *BRIEFLY, "env.replicas=3", output="three")


@pytest.mark.parametrize(
    "flaws", [{"shares": "world", "follows_seeds": False}, {"follows_seeds": False}, {"shares": "generator"}], ids=str
)
def test_where_it_cannot_be_told_the_default_is_one_replica_and_more_can_be_asked_for(flaws, capsys):
    with CoinServer(**flaws) as server:
        train(*server.overrides, *BRIEFLY)
        assert replicas_of_run() == 1 and "For more, set env.replicas=8" in capsys.readouterr().out
        assert resumed("steps=320")["steps"] == 320
        os.rename("run", "first")
        train(*server.overrides, *BRIEFLY, "env.replicas=3")
        assert replicas_of_run() == 3 and "For more" not in capsys.readouterr().out
        evaluated("run=run")
        assert "Going on with env.replicas=1" in capsys.readouterr().out


def test_faults_during_the_test_do_not_make_a_sound_simulator_suspect():
    with CoinServer() as server:
        server.drops = lambda steps: steps in (3, 4, 5, 30, 31, 90)
        assert train(*server.overrides, *BRIEFLY)["faults"] == {"dropped": 6}
    assert replicas_of_run() == 8


class OneClock(Guess):
    clock = 0

    def draw(self):
        OneClock.clock = OneClock.clock + 1 if self.age else 0
        return super().draw() + OneClock.clock


def test_plain_envs_that_share_a_world_in_their_process_are_refused(capsys):
    with pytest.raises(GymwireError, match=r"share a world.*process"):
        train(f"env.id={__name__}:OneClock", *BRIEFLY)
    assert run("check", [f"env.id={__name__}:OneClock"]) == 1 and "share a world" in capsys.readouterr().out


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_such_an_env_trains_alone_in_its_process_and_no_evaluation_disturbs_it(workers, request):
    if workers:
        request.getfixturevalue("shared_ray")
    alone = (f"env.id={__name__}:OneClock", f"env.replicas={workers or 1}", "eval.every=64", "eval.episodes=2")
    train(*BRIEFLY, *alone, "eval.max_steps=3", spy(), workers=workers)
    for buffer in Spy.last.rollouts:
        clocks, starts = buffer.observations[..., 1], buffer.episode_starts
        assert (np.abs(clocks[starts == 1]) <= 1).all()
    ends = [step["infos"][0]["terminal_observation"][1] for step in Spy.last.steps if step["dones"][0]]
    assert ends and all(abs(clock - 20) <= 1 for clock in ends)


class Unseeded(Guess):
    """Differs from its seed only now and then."""

    def draw(self):
        return super().draw() + np.float32(np.random.default_rng().random() < 0.04)


@pytest.mark.parametrize("seed", range(5))
def test_an_env_in_the_process_that_ignores_its_seed_keeps_its_replicas(seed):
    train(f"env.id={__name__}:Unseeded", *BRIEFLY, "eval.episodes=0", f"seed={seed}")
    assert replicas_of_run() == 8
