"""`gymwire check` on sound and broken envs, and `gymwire play`."""

import io
import json
import socket
import sys
import threading
from pathlib import Path
from typing import ClassVar

import pytest
from peers import Count, InProcess, count, tcp_server

from gymwire.envs import Action
from gymwire.train.cli import check, run

pytestmark = pytest.mark.slow


@pytest.fixture
def problems(capsys):
    """The problems that `gymwire check` lists."""

    def listed(*overrides):
        status = run("check", list(overrides))
        found = capsys.readouterr().out.split("\n- ")[1:]
        assert status == bool(found)
        return found

    return listed


def test_a_sound_env_is_described_and_passes_without_training(capsys):
    assert run("check", ["env=crane"]) == 0
    output = capsys.readouterr().out
    for text in (
        "observe crane.yard (Yard): Where the hook",
        "x.direction: one of 'back', 'forward'",
        "Action space: Box(-1.0, 1.0, (6,), float32)",
        "PPO fits",
        "in 20 steps, truncated",
        "Reply times over 60 steps",
        "Unasked frames: none",
        "A world for each connection: yes",
        "No problems found",
    ):
        assert text in output
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        (["env.kwargs.flaw=nan_place"], "holds NaN"),
        (["env.kwargs.flaw=outside"], "outside the observation space"),
        (["env.kwargs.flaw=shape"], "has the shape (3,)"),
        (["env.kwargs.flaw=nan_reward"], "reward is nan"),
        (["env.kwargs.flaw=raises"], "KeyError: 'gear'"),
        (["env.max_episode_steps=null"], "Set env.max_episode_steps"),
        (["algo=sac"], "SAC"),
        (["algo.n_step=3"], "n_steps"),
        (["env.id=plain_envs:Wolk"], "Did you mean Walk"),
    ],
)
def test_a_flaw_of_a_plain_env_is_listed_once(problems, overrides, complaint):
    [problem] = problems("env.id=plain_envs:Walk", "env.max_episode_steps=5", *overrides)
    assert complaint in problem


@pytest.mark.parametrize(
    ("replies", "complaint"),
    [
        ([count(terminated=True)], 'No frame had a "reward"'),
        ([count(reward=1, done=True)], '"done"'),
        ([count("x")], "Count.n"),
        ([count(reward=1, terminated=True)] * 2, "nobody asked"),
        (["{"], "garbled"),
        ([], "no reply within"),
    ],
)
def test_a_flaw_of_a_simulator_is_listed_once(problems, replies, complaint):
    def talk(requests, send):
        for request in requests:
            if b"env.reset" in request:
                send(json.dumps(count()))
            elif replies:
                send("\n".join(reply if isinstance(reply, str) else json.dumps(reply) for reply in replies))

    with tcp_server(talk) as port:
        [problem] = problems(
            "env.id=peers:OverTcp", f"env.connection.port={port}", f"env.timeout_s={30 if replies else 0.5}"
        )
    assert complaint in problem


@pytest.mark.parametrize(
    ("flaw", "complaint"), [("one world", "share a world"), ("one connection", "one connection at a time")]
)
def test_a_simulator_that_cannot_serve_two_replicas_is_listed_unless_there_is_one(problems, flaw, complaint):
    world, turn = {}, threading.Semaphore(1 if flaw == "one connection" else 99)

    def talk(requests, send):
        with turn:
            for request in map(json.loads, requests):
                world["n"] = world["n"] + request["amount"] + 1 if "amount" in request else 0
                send(json.dumps(count(world["n"], reward=1)))

    with tcp_server(talk) as port:
        overrides = (
            "env.id=peers:OverTcp",
            f"env.connection.port={port}",
            "env.max_episode_steps=5",
            "env.timeout_s=1",
        )
        [problem] = problems(*overrides)
        assert complaint in problem and not problems(*overrides, "env.replicas=1")


def test_a_slow_env_that_never_ends_is_listed(problems, monkeypatch):
    monkeypatch.setattr(check, "MAX_S", 0.2)
    [problem] = problems("env.id=plain_envs:Walk", "env.kwargs.flaw=slow")
    assert "Set env.max_episode_steps" in problem


def test_a_simulator_that_is_not_there_is_listed_once(problems):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        [problem] = problems("env.id=peers:OverTcp", f"env.connection.port={unused.getsockname()[1]}")
    assert "could not connect to tcp://127.0.0.1" in problem


class Bag(Count):
    items: list[int] = []


class Pour(Action):
    action_type: ClassVar[str] = "pour"
    litres: float


class Careless(InProcess):
    REGISTER_OBSERVES, REGISTER_ACTIONS = [Bag], [Pour]

    def __init__(self, _):
        super().__init__({"frames": [count(), count(terminated=True)]})


def test_every_problem_is_listed_not_only_the_first(problems):
    found = problems(f"env.id={__name__}:Careless", "workers.count=99", "algo.gama=1")
    expected = ["workers.count=99", "Bag.items", "Pour.litres", '"reward"', "gamma"]
    assert [word for problem in found for word in expected if word in problem] == expected


def test_play_launches_the_simulator_and_takes_typed_actions(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("3\nchoice=1\n"))
    assert run("play", ["env=ledger"]) == 0
    output = capsys.readouterr().out
    assert "step=1, last=3)  reward=3\n" in output and "step=2, last=1)  reward=1.01\n" in output


def test_play_refuses_a_plain_env(capsys):
    assert run("play", ["env.id=CartPole-v1"]) == 1
    assert "drives a typed Env" in capsys.readouterr().err
