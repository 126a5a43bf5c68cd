"""Replicas whose simulators are child processes start them a few at a time."""

import os

import pytest
from support import train

CHILD = """
import os, sys, time
mark = f"starting-{os.getpid()}"
open(mark, "w").close()
time.sleep(0.3)
with open("crowds", "a") as file:
    print(sum(name.startswith("starting-") for name in os.listdir()), file=file)
os.remove(mark)
for line in sys.stdin:
    print('{"observe_type": "ledger.entry", "episode": 0, "step": 0, "last": 0, "reward": 0}')
"""
ENV = """
from gymwire.envs import ProcessConnection
from gymwire.envs.examples.ledger import Ledger
class Piped(Ledger):
    connection_class = ProcessConnection
"""


@pytest.mark.slow
def test_child_processes_take_turns_to_start(tmp_path):
    (tmp_path / "child.py").write_text(CHILD)
    (tmp_path / "piped.py").write_text(ENV)
    limit = max(os.cpu_count(), 4)
    overrides = ("env.id=piped:Piped", "env.connection.command=python child.py", f"env.replicas={3 * limit}")
    assert train(*overrides, "algo.n_steps=2", "steps=1", "eval.episodes=0")["faults"] == {}
    crowds = [int(line) for line in (tmp_path / "crowds").read_text().split()]
    assert len(crowds) == 3 * limit and max(crowds) <= limit
