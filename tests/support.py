"""Helpers that many test files share."""

import contextlib
import csv
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gymwire.envs.children import Child

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
# Held until the process ends.
_RESERVATIONS = []


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def summary_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def train(*overrides, output="run", workers=0):
    """Train in this process and return the summary. Errors are raised, not printed."""
    from gymwire.train.cli.train import main

    assert main([f"workers.count={workers}", f"output={output}", *overrides]) == 0
    return summary_of(output)


def wait_until(condition, timeout_s=90, interval_s=0.05):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(interval_s)
    return result


class Command:
    """`python train/<launcher>.py` in a process of its own, with all its descendants marked."""

    def __init__(self, launcher, *arguments, **environment):
        self.mark = os.urandom(8).hex()
        self.log = Path(f"{launcher}-{self.mark}.log").absolute()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, ROOT / "train" / f"{launcher}.py", *map(str, arguments)],
                stdout=log,
                stderr=subprocess.STDOUT,
                # Ray's workers overwrite their environment with their title, unless told not to.
                env={**os.environ, "TEST_MARK": self.mark, "SPT_NOENV": "1", **environment},
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait(10)

    @property
    def output(self):
        return self.log.read_text()

    def wait(self, timeout_s=200):
        return self.process.wait(timeout_s)

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output

    def processes(self):
        """All that still live of the command and whatever it started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


@contextlib.contextmanager
def running_simulator(*arguments, program=("-m", "gymwire.envs.examples.simulator")):
    """Yields the URL of a simulator process."""
    with subprocess.Popen(
        [sys.executable, *program, *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield f"ws://127.0.0.1:{process.stdout.readline().split()[1]}"
        finally:
            process.kill()


def evaluated(*words):
    """The summary of `gymwire evaluate`, run in this process."""
    from gymwire.train.cli.evaluate import main

    assert main([*words, "output=scored", "video=false"]) == 0
    return summary_of("scored")


def resumed(*overrides, run="run"):
    from gymwire.train.cli.train import main

    assert main([f"resume={run}", *overrides]) == 0
    return summary_of(run)


def callback(path, **arguments):
    return "callbacks=[{" + ",".join([f"_target_:{path}", *(f"{k}:{v}" for k, v in arguments.items())]) + "}]"


def play(env, act, seed):
    """The total reward of one episode."""
    observation, _ = env.reset(seed=seed)
    total, over = 0, False
    while not over:
        observation, reward, *endings, _ = env.step(act(observation))
        total, over = total + reward, any(endings)
    return total


def free_port():
    from gymwire.workers.worlds.ports import PortReservation

    reservation = PortReservation()
    _RESERVATIONS.append(reservation)
    return reservation.port


def program(*names):
    """The path of the first that is installed. Without any, the test is skipped."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None) or pytest.skip(
        f"needs {names[0]}"
    )


@contextlib.contextmanager
def running(*command, **how):
    """A program, which is ended with all its children."""
    child = Child(command, **{"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | how)
    try:
        yield child.process
    finally:
        child.stop()


def is_listening(port):
    return any(each.laddr.port == port and each.status == "LISTEN" for each in psutil.net_connections("tcp"))


@contextlib.contextmanager
def broker():
    """Yields the port of a mosquitto on loopback."""
    port = free_port()
    with running(program("mosquitto"), "-p", port):
        wait_until(lambda: is_listening(port))
        yield port
