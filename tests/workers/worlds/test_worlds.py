"""Replicas that share a world are found out before anything is trained or scored."""

import os
import socket
import threading
from pathlib import Path

import numpy as np
import pytest
import yaml
from guessing import BRIEFLY, CoinServer, Guess, NameTheCoin
from support import evaluated, resumed, rows_of, train
from toys import Spy, spy

from gymwire.envs import GymwireError
from gymwire.train.cli import run

pytestmark = pytest.mark.slow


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
        (("env.replicas=2",), 2),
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


class AsksEachTime(Guess):
    """Keeps no socket between two requests, and ignores its seed."""

    def __init__(self, port):
        super().__init__()
        self.port = port

    def reset(self, *, seed=None, options=None):
        socket.create_connection(("127.0.0.1", self.port)).close()
        return super().reset()


def test_that_holds_for_a_client_without_a_lasting_socket_and_for_replicas_with_names():
    with CoinServer(shares="world", follows_seeds=False) as server:
        train(f"env.id={__name__}:AsksEachTime", f"env.kwargs.port={server.server_address[1]}", *BRIEFLY)
        assert replicas_of_run() == 1
        os.rename("run", "first")
        train(*server.overrides, "env.connection.player=bot-%index%", *BRIEFLY)
        assert replicas_of_run() == 1


class OpensStill(NameTheCoin):
    """Shows a title screen for the first steps of each episode."""

    async def exchange(self, request):
        self.waited = self.waited + 1 if "side" in request else 0
        frame = await super().exchange(request)
        return {"observe_type": "coin", "side": 0, "age": 0, "reward": 0} if self.waited < 15 else frame


def test_an_opening_that_never_changes_is_no_proof_of_separate_worlds():
    with CoinServer() as sound, CoinServer(shares="world") as shared:
        train(*sound.overrides, f"env.id={__name__}:OpensStill", *BRIEFLY)
        assert replicas_of_run() == 8
        os.rename("run", "first")
        train(*shared.overrides, f"env.id={__name__}:OpensStill", *BRIEFLY)
        assert replicas_of_run() == 1


class WaitsForAll(Guess):
    def step(self, action):
        with MEETING:
            ticket = TICKETS[0] = TICKETS[0] + 1
            MEETING.notify_all()
            MEETING.wait_for(lambda: TICKETS[0] >= ticket + ticket % 2 or hasattr(self, "is_closed"))
        return super().step(action)

    def reset(self, *, seed=None, options=None):
        return super().reset()

    def close(self):
        with MEETING:
            self.is_closed, TICKETS[0] = True, 0
            MEETING.notify_all()


MEETING, TICKETS = threading.Condition(), [0]


def test_an_unseeded_outside_that_waits_for_all_its_clients_costs_no_fault():
    summary = train(
        f"env.id={__name__}:WaitsForAll", "env.blocking=true", "env.replicas=2", *BRIEFLY, "eval.episodes=0"
    )
    assert (summary["steps"], summary["faults"]) == (256, {})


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


@pytest.mark.parametrize("workers", [0, 2])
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
