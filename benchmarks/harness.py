"""Starting simulators, Gymwire and peers, and reading off their speed."""

import argparse
import contextlib
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from workloads import IMAGE_ENVS, LATENCY_MS, WIRE, WIRE_CROWD, WIRE_PENDULUM, WORKLOADS, Workload, cpu_s, memory_mib

HERE = Path(__file__).resolve().parent
RUN = [sys.executable, str(HERE.parent / "train" / "run.py")]
PEERS, SAMPLE_FACTORY = HERE.parent / ".venv-peers", HERE.parent / ".venv-sample-factory"
ENV_CLASSES = {
    WIRE: "gymwire.envs.examples.cartpole:CartPole",
    WIRE_PENDULUM: "gymwire.envs.examples.pendulum:Pendulum",
    WIRE_CROWD: "gymwire.envs.examples.crowds:CartPoles",
}
PEER_TIMEOUT_S = 600
# RLlib starts a stock Ray, which calls cloud metadata hosts. In here nothing gets out.
_ISOLATE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def options(
    description: str, parts: Sequence[str] = (), with_peers: bool = False, with_sample_factory: bool = False
) -> argparse.Namespace:
    """Read the command line. With peers, install them and go on in a network namespace that has only loopback."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--simulator", help="a script to run in place of the bundled simulator, with its options")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--turns", type=int, default=3, help="how often to repeat what is reported as a median")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if with_peers and not given.isolated:
        _install(PEERS, sys.executable, "peers.txt")
        if with_sample_factory:
            _install(SAMPLE_FACTORY, "python3.12", "sample_factory.txt")
        os.execvp(_ISOLATE[0], [*_ISOLATE, sys.executable, *sys.argv, "--isolated"])
    return given


def _install(folder: Path, python: str, requirements: str) -> None:
    if not (folder / "ready").exists():
        subprocess.run([python, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "-qr", HERE / requirements], check=True)
        (folder / "ready").touch()


@contextlib.contextmanager
def simulator(
    script: str | None, task: str = "cartpole", *arguments: Any, latency_ms: float = LATENCY_MS
) -> Iterator[str]:
    program = [script] if script else ["-m", "gymwire.envs.examples.simulator"]
    command = [sys.executable, *program, task, "--latency-ms", str(latency_ms), *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield f"ws://127.0.0.1:{process.stdout.readline().split()[1]}"
        finally:
            process.kill()


@dataclass
class Result:
    # In steady state: from the first row that was logged after an update, to the last.
    steps_per_second: float
    memory_mib: float
    # Of all its processes, without the simulator.
    cpu_s_per_step: float = 0
    summary: dict[str, Any] | None = None
    first_step_s: float = 0
    command_s: float = 0
    # In steady state too. Each costs a reset, which takes a reply and is no step.
    episodes_per_step: float = 0


def overrides_for(workload: Workload, url: str) -> list[str]:
    env = workload.env
    words = [f"env.id={ENV_CLASSES[env]}", f"env.connection.url={url}"] if env in ENV_CLASSES else [f"env.id={env}"]
    words += [
        f"algo={workload.algo.lower().replace('recurrent', 'recurrent_')}",
        f"env.replicas={workload.replicas}",
        f"steps={workload.steps * workload.longer}",
    ]
    return words + [f"algo.{key}={json.dumps(value).replace(chr(34), '')}" for key, value in workload.settings.items()]


def gymwire(*overrides: str, output: Path | None = None, **environment: str) -> Result:
    """One `train/run.py` command, without the final evaluation unless the overrides ask for it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, started, memory, first = output or Path(scratch, "run"), time.perf_counter(), 0.0, 0.0
        command, cpu_times = [*RUN, "eval.episodes=0", f"output={folder}", *overrides], []
        with subprocess.Popen(
            command, cwd=HERE, stdout=subprocess.PIPE, text=True, env=os.environ | environment
        ) as job:
            for line in job.stdout:
                if "steps/s |" in line and not first:
                    first, memory = time.perf_counter() - started, memory_mib(psutil.Process(job.pid))
                if "steps/s |" in line:
                    cpu_times.append((int(line.partition("/")[0].replace(",", "")), cpu_s(psutil.Process(job.pid))))
        if job.returncode:
            raise SystemExit(f"{command} failed")
        command_s = time.perf_counter() - started
        events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
        rows = events.Scalars("train/learning_rate") if "train/learning_rate" in events.Tags()["scalars"] else []
        speed = (rows[-1].step - rows[0].step) / (rows[-1].wall_time - rows[0].wall_time) if len(rows) > 1 else 0
        cpu = (cpu_times[-1][1] - cpu_times[0][1]) / max(cpu_times[-1][0] - cpu_times[0][0], 1)
        summary = json.loads((folder / "summary.json").read_text())
        ended = _episodes_per_step(folder, rows[0].step, rows[-1].step) if speed else 0
        return Result(speed, memory, cpu, summary, first, command_s, ended)


def _episodes_per_step(folder: Path, first: int, last: int) -> float:
    with (folder / "episodes.csv").open() as file:
        return sum(first < int(episode["step"]) <= last for episode in csv.DictReader(file)) / (last - first)


def peer(name: str, workload: str, url: str = "-", *more: Any, threads: int = 1) -> Result:
    python = sys.executable if name == "ray-vec-env" else PEERS / "bin/python"
    program = [python, HERE / "peer.py"]
    if name == "torchrl":
        program = [python, HERE / "torchrl_peer.py"]
    elif name == "sample-factory":
        program = [SAMPLE_FACTORY / "bin/python", HERE / "sample_factory_peer.py"]
    started = time.perf_counter()
    done = subprocess.run(
        [*program, name, workload, url, *map(str, more)],
        capture_output=True,
        text=True,
        timeout=PEER_TIMEOUT_S,
        env=os.environ | {"PEER_THREADS": str(threads)},
    )
    if done.returncode:
        raise SystemExit(f"{name} failed on {workload}:\n{done.stderr}")
    report = next(line for line in done.stdout.splitlines() if line.startswith('{"steps_per_second"'))
    return Result(**json.loads(report), command_s=time.perf_counter() - started)


def peer_at_its_best(name: str, workload: str, url: str = "-") -> Result:
    """One torch thread is the faster for PPO on small networks. Anywhere else, all of them get a try too."""
    is_small = workload in WORKLOADS and WORKLOADS[workload].algo == "PPO" and WORKLOADS[workload].env not in IMAGE_ENVS
    results = [peer(name, workload, url, threads=count) for count in ({1} if is_small else {1, os.cpu_count()})]
    return max(results, key=lambda result: result.steps_per_second)


def row(*cells: Any) -> None:
    print(
        "| " + " | ".join(f"{cell:,.0f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|" + "---|" * len(cells))
