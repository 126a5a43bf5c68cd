"""A launched simulator is restarted when it dies or hangs, and its output is handed over whole."""

import contextlib
import os
import time
from pathlib import Path

import pytest
from sabotage import check_rollout_buffers, saboteur
from support import train, wait_until
from toys import Spy

from gymwire.envs import ConnectionFault
from gymwire.envs.examples.ledger import Ledger
from gymwire.envs.recipe import recipe_for
from gymwire.workers.worlds.replica import Replica
from gymwire.workers.worlds.simulators import Simulator
from gymwire.workers.worlds.spec import ReplicaSpec


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_a_launched_simulator_that_dies_or_hangs_is_restarted(name, tmp_path):
    overrides = ("env=ledger", "env.timeout_s=2", "env.launch_timeout_s=10", "algo.n_steps=32", "algo.n_epochs=1")
    summary = train(*overrides, "steps=1024", saboteur("simulator", [2], name))
    assert summary["faults"]["simulator"] == 1
    check_rollout_buffers(Spy.last)
    assert (tmp_path / "run/simulators/worker-0.log").read_text().count("ready") == 2


def test_a_simulator_that_has_answered_since_its_last_fault_is_not_taken_for_hung():
    launched, faults = Simulator("python -m gymwire.envs.examples.simulator ledger --port %port%", 0, "healthy"), []
    recipe = recipe_for(Ledger, connection={"url": "ws://127.0.0.1:%port%"})
    replica = Replica(ReplicaSpec(recipe, (0,)), 0, launched, faults.append)
    with contextlib.ExitStack() as stack:
        stack.callback(launched.stop)
        stack.callback(replica.close)
        replica.begin()
        replica._failed(ConnectionFault("a blip"))
        replica.begin()
        recipe.launch_timeout_s = 0.2
        time.sleep(0.3)
        replica.begin()
    assert len(faults) == 1


@pytest.mark.slow
def test_a_simulator_that_resets_but_no_longer_steps_is_restarted():
    Path("sim.py").write_text(
        """
import pathlib, sys
first = not pathlib.Path("started").exists()
pathlib.Path("started").touch()
from gymwire.envs.examples import simulator
answer = simulator.Session.on_ws_frame
if first:
    simulator.Session.on_ws_frame = lambda self, line, frame: (
        b"env.reset" in frame.get_payload_as_bytes() and answer(self, line, frame)
    )
options = dict(task="ledger", port=int(sys.argv[1]), latency_ms=0, drop=0, garble=0, stall=0, stall_s=0)
options |= dict(reset_ms=0, slow_every=0, dial=None, agents=0, tick_ms=0)
simulator.uvloop.run(simulator.serve(simulator.argparse.Namespace(**options)))
"""
    )
    limits = ("env.timeout_s=1", "env.launch_timeout_s=8", "env.patience_s=60", "algo.n_steps=8", "steps=64")
    assert train("env=ledger", "env.launch=python sim.py %port%", *limits)["faults"]["simulator"] == 1


def test_a_simulator_may_reopen_its_output():
    script = "echo a long first line; until [ -e go ]; do sleep 0.01; done; echo short > /dev/stderr"
    careless = Simulator(["sh", "-c", script], 0, "careless")
    assert wait_until(careless.take_output) == "a long first line\n"
    Path("go").touch()
    assert wait_until(careless.take_output) == "short\n"
    careless.stop()


def test_a_simulators_output_takes_no_room_once_it_is_handed_over():
    talkative = Simulator(["python", "-c", "for line in range(9000): print(str(line).rjust(999))"], 0, "talkative")
    taken = []
    wait_until(lambda: taken.append(talkative.take_output()) or talkative.exit_code() is not None)
    taken.append(talkative.take_output())
    talkative.stop()
    assert "".join(taken).split() == list(map(str, range(9000))) and talkative.last_words().endswith("8999")
    assert os.fstat(talkative._output.fileno()).st_blocks * 512 < 3 * 2**20
