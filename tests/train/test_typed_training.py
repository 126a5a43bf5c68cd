"""What a typed Env can count on in a run: its endpoints, simulators and secrets."""

import itertools
import shutil
import zipfile
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import pytest
from peers import InProcess, echo, tcp_server, websocket_server
from pydantic import Field
from support import ROOT, Command, summary_of, train

from gymwire.envs import Action, Array, GymwireError, Observe
from gymwire.train import load_policy
from gymwire.train.cli import run

pytestmark = pytest.mark.slow

TINY = "env.replicas=2", "steps=32", "algo.n_steps=16", "algo.batch_size=32", "algo.n_epochs=1", "eval.episodes=2"
TINY += ("env.max_episode_steps=4",)


class Camera(Observe):
    observe_type: ClassVar[str] = "camera"
    keys: Annotated[np.ndarray, Array((64, 64, 3), "uint8")]
    温度: float = Field(alias="temp.c")


class Seeing(InProcess):
    REGISTER_OBSERVES = [Camera, *InProcess.REGISTER_OBSERVES]

    def __init__(self, _):
        frame = {"observe_type": "camera", "keys": "A" * 16384, "temp.c": 1, "reward": 1}
        super().__init__({"frames": [{"observe_type": "count", "n": 1}, frame]})


class Shout(Action):
    action_type: ClassVar[str] = "shout"
    text: str
    volume: float


class Unplayable(InProcess):
    REGISTER_ACTIONS = [Shout]

    async def connect(self):
        raise AssertionError("connected")


def test_an_image_gets_a_cnn_under_any_field_name():
    assert train(f"env.id={__name__}:Seeing", *TINY)["eval_mean_reward"] == 4
    policy = load_policy("run")
    assert "NatureCNN" in str(policy.model.policy)
    assert policy.act(Camera(keys=np.zeros((64, 64, 3)), **{"temp.c": 0})).amount in (0, 1, 2)


def test_training_refuses_free_actions_before_connecting():
    with pytest.raises(GymwireError, match=r"Shout\.text.*Literal.*\nShout\.volume.*Field\(ge=0, le=1\)"):
        train(f"env.id={__name__}:Unplayable")
    assert not Path("run").exists()


def test_each_replica_talks_to_its_own_endpoint_alone():
    visits = []

    def world(name):
        return tcp_server(lambda requests, send: (visits.append(name), echo(requests, send)))

    with world("a") as first, world("b") as second:
        assert train("env.id=peers:OverTcp", f"env.connection.port=[{first},{second}]", *TINY)["faults"] == {}
    assert sorted(visits) == ["a", "b"]


SLOW_TO_LISTEN = """
import json, socketserver, sys, time
print("I am", sys.argv[2], *sys.argv[3:])
time.sleep(0.3)
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        for _ in self.rfile:
            self.wfile.write(b'{"observe_type": "count", "n": 0, "reward": 1}\\n')
socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
LAUNCHED = "env.id=peers:OverTcp", "env.connection.port=%port%", *TINY


@pytest.mark.parametrize(("per", "count"), [("worker", 1), ("replica", 2)])
def test_launched_simulators_are_waited_for_and_their_output_is_kept(per, count):
    Path("sim.py").write_text(SLOW_TO_LISTEN)
    summary = train(*LAUNCHED, "env.launch=python sim.py %port% %index%", f"env.launch_per={per}")
    assert (summary["eval_mean_reward"], summary["faults"]) == (4, {})
    logs = {log.name: log.read_text() for log in Path("run/simulators").glob(f"{per}-*")}
    assert logs == {f"{per}-{index}.log": f"I am {index}\n" for index in range(count)}


def test_a_plain_env_is_given_the_port_of_its_launched_simulator():
    Path("sim.py").write_text(SLOW_TO_LISTEN)
    launch = "env.launch=python sim.py %port% %index%", "env.kwargs.port=%port%"
    summary = train("env.id=plain_envs:Dialling", *launch, *TINY)
    assert (summary["eval_mean_reward"], summary["faults"]) == (4, {})


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("exit('no licence')", "ended with code 1"),
        ("print('no licence'); __import__('time').sleep(99)", "not answered"),
    ],
)
def test_a_simulator_that_does_not_come_up_is_quoted(code, complaint):
    Path("sim.py").write_text(code)
    with pytest.raises(GymwireError, match=rf"(?s){complaint}.*no licence"):
        train(*LAUNCHED, "env.launch=python sim.py", "env.launch_timeout_s=2")


def everything_in(folder):
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        yield file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                yield from map(archive.read, archive.namelist())


def test_secrets_reach_the_server_and_no_output_file_or_archive(monkeypatch, capfd):
    monkeypatch.setenv("SIM_KEY", "hunter-variable")
    Path("sim.py").write_text("import sys, time; print('key', sys.argv[1]); time.sleep(99)")
    seen = []

    def talk(socket, send):
        seen.append(socket.request)
        echo(itertools.islice(socket, 6), send)
        socket.close(1008, f"expired: {socket.request.path} {socket.request.headers['X-Key']}")

    with websocket_server(talk) as port:
        overrides = [
            "env.id=peers:OverWebSocket",
            f"env.connection.url='ws://me:hunter-password@127.0.0.1:{port}/?key=hunter-query'",
            "env.connection.headers.X-Key=hunter-header",
            "env.connection.headers.X-Other=${oc.env:SIM_KEY}",
            "env.launch=python sim.py ${oc.env:SIM_KEY}",
            *TINY,
        ]
        assert train(*overrides)["faults"]["dropped"]
        assert run("check", overrides) == 1
        assert run("train", [*overrides, "--cfg"]) == 0
    assert "hunter-query" in seen[0].path
    assert (seen[0].headers["X-Key"], seen[0].headers["X-Other"]) == ("hunter-header", "hunter-variable")
    output = "".join(capfd.readouterr())
    assert "expired" in output and "hunter" not in output
    assert "${oc.env:SIM_KEY}" in Path("run/config.yaml").read_text()
    assert Path("run/simulators/worker-0.log").read_text() == "key <redacted>\n"
    assert not any(b"hunter" in data for data in everything_in("run"))


@pytest.mark.parametrize("name", ["envs.mine:MyEnv", "envs/mine.py:MyEnv"])
def test_a_file_dropped_into_the_checkouts_envs_folder_trains(name):
    for folder in ("envs", "workers"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    Path("envs/mine.py").write_text(
        "import envs, peers, sdk.base.env\n"
        "assert envs.Env is sdk.base.env.Env\n"
        "class MyEnv(peers.InProcess):\n"
        "    def __init__(self, _):\n"
        "        super().__init__({'frames': [peers.count(reward=1)]})\n"
    )
    arguments = f"env.id={name}", "workers.count=0", "output=run", *TINY
    with Command("run", *arguments, PYTHONPATH=f"{Path(__file__).parent}:{ROOT}/tests") as command:
        assert command.wait() == 0, command.output
    assert summary_of("run")["eval_mean_reward"] == 4
