"""Each feature through the interface that users call, small and about ten times larger."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import HERE, gymwire, heading, options, overrides_for, peer_at_its_best, row
from messages import microseconds
from workloads import UNTUNED

from gymwire.envs.examples.cartpole import CartState
from gymwire.train import load_policy

PPO = ("algo.n_steps=128", "algo.batch_size=256", "algo.n_epochs=4")
TRAINING = {
    "WebSocket, flat messages": ("env=cartpole_ws",),
    "child process, nested messages and mixed actions": ("env=crane",),
    "TCP, text": ("env=helpdesk",),
    "TCP, audio": ("env=notes",),
    "legal moves": ("env=tictactoe", "algo=maskable_ppo"),
    "WebSocket, evaluated every 10,000 steps": ("env=cartpole_ws", "eval.episodes=8", "eval.every=10000"),
    "continuous actions": ("env.id=Pendulum-v1",),
    "`normalize=true`": ("env.id=Pendulum-v1", "normalize=true"),
    "a callback": (
        "env.id=Pendulum-v1",
        "callbacks=[{_target_:stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes,max_episodes:1e9}]",
    ),
    "`env.blocking=true`": ("env.id=Pendulum-v1", "env.blocking=true"),
    "256x256 networks": ("env.id=Pendulum-v1", "algo.policy_kwargs.net_arch=[256,256]"),
}


def training() -> None:
    heading("PPO, steps/s", "8 replicas, even", "8, free", "80, even", "80, free")
    sizes = [("env.replicas=8", "steps=10240"), ("env.replicas=80", "steps=40960")]
    for label, overrides in TRAINING.items():
        runs = (gymwire(*PPO, *overrides, *size, f"pace={pace}") for size in sizes for pace in ("even", "free"))
        row(label, *(run.steps_per_second for run in runs))


def worlds() -> None:
    dialling = "python -m gymwire.envs.examples.simulator cartpole --dial ws://127.0.0.1:%port% --clients"
    crowd = "env.launch=python -m gymwire.envs.examples.simulator cartpole --port %port% --agents"
    wrapper = "env.wrappers=[{_target_:gymnasium.wrappers.ClipReward,max_reward:1}]"
    vector = "env.id=gymnasium:make_vec", "env.kwargs.id=CartPole-v1", "env.replicas=1"
    game = "env.id=pettingzoo.classic.connect_four_v3:env", "algo=maskable_ppo"
    heading("PPO, steps/s", "8 agents, even", "80, even", "80, free")
    for label, overrides in {
        "clients that dial in": lambda count: [
            *("env=cartpole_ws", "env.connection.listen=true", f"env.replicas={count}"),
            f"env.launch={dialling} {count // 2}",
        ],
        "two connections with many agents": lambda count: ["env=cartpole_crowd", f"{crowd} {count // 2}"],
        "the same, with a wrapper": lambda count: ["env=cartpole_crowd", f"{crowd} {count // 2}", wrapper],
        "`make_vec`": lambda count: [*vector, f"env.kwargs.num_envs={count}"],
        "Connect Four in self-play": lambda count: [*game, f"env.replicas={count}"],
    }.items():
        cases = (8, "even", 10_240), (80, "even", 40_960), (80, "free", 40_960)
        runs = (gymwire(*PPO, *overrides(count), f"pace={pace}", f"steps={steps}") for count, pace, steps in cases)
        row(label, *(run.steps_per_second for run in runs))


def replicas() -> None:
    heading("Until the first update", "200 replicas", "2,048 replicas")
    for label, env in (("a Gymnasium id", "CartPole-v1"), ("`file.py:Class`", f"{HERE}/workloads.py:Recall")):
        job = f"env.id={env}", "algo.n_steps=2", "algo.batch_size=400", "algo.n_epochs=1", "steps=8192"
        row(label, *(f"{gymwire(*job, f'env.replicas={count}').first_step_s:.1f} s" for count in (200, 2048)))


def algorithms() -> None:
    heading("SB3's default settings, steps/s", "Gymwire", "SB3", "Ratio")
    for name, workload in UNTUNED.items():
        ours = gymwire(*overrides_for(workload, "")).steps_per_second
        stock = peer_at_its_best("sb3", name).steps_per_second
        row(name, ours, stock, f"{ours / stock:.2f}x")


def timed(function: Callable[[], Any]) -> str:
    started = time.perf_counter()
    function()
    return f"{time.perf_counter() - started:.2f} s"


def command(launcher: str, *arguments: str, cwd: Path | None = None) -> str:
    words = [sys.executable, HERE.parent / "train" / launcher, *arguments]
    return timed(functools.partial(subprocess.run, words, check=True, capture_output=True, cwd=cwd))


def afterwards() -> None:
    heading("After training", "Small", "Larger")
    with tempfile.TemporaryDirectory() as scratch:
        runs = {width: Path(scratch, f"ppo{width}") for width in (64, 640)}
        for width, run in runs.items():
            gymwire(
                f"steps={30_000 if width == 64 else 256}", f"algo.policy_kwargs.net_arch=[{width},{width}]", output=run
            )
        row(
            "`evaluate.py`, 20 and 200 episodes of 500 steps",
            *(command("evaluate.py", f"run={runs[64]}", f"eval.episodes={count}") for count in (20, 200)),
        )
        policies, state = [load_policy(run) for run in runs.values()], CartState(x=0, x_dot=0, theta=0.1, theta_dot=0)
        row(
            "`load_policy` after imports, 64 and 640 wide",
            *(timed(functools.partial(load_policy, run)) for run in runs.values()),
        )
        row("`act`, the same", *(f"{microseconds(functools.partial(policy.act, state)):.0f} µs" for policy in policies))

        saves, resumes = [], []
        for size in (100_000, 1_000_000):
            run, dqn = Path(scratch, f"dqn{size}"), ("algo=dqn", "algo.gradient_steps=0", "algo.train_freq=250")
            gymwire(
                "env.id=CartPole-v1", *dqn, "env.replicas=100", f"steps={size}", f"algo.buffer_size={size}", output=run
            )
            resumes.append(command("run.py", f"resume={run}", f"steps={size + 50_000}", "checkpoint.every_s=0"))
            saves.append(f"{max(run.glob('checkpoints/*')).stat().st_size / 2**20:.0f} MiB")
        row("checkpoint with a full buffer of 100,000 and 1,000,000", *saves)
        row("resuming that for 50,000 steps, and saving it again", *resumes)


@contextlib.contextmanager
def cluster(folder: str) -> Iterator[str]:
    """A head on this machine. Yields its dashboard's address."""
    start = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--node-ip-address=127.0.0.1"]
    start += ["--disable-usage-stats", f"--temp-dir={folder}"]
    with subprocess.Popen(start, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONUNBUFFERED": "1"}) as head:
        try:
            next(line for line in head.stdout if "--block" in line)
            yield "http://127.0.0.1:8265"
        finally:
            head.terminate()


def submission() -> None:
    heading("A project in files of 10 KiB", "Until `submit.py` detaches", "Until a job of 256 steps has ended")
    with tempfile.TemporaryDirectory() as scratch, cluster(scratch) as address:
        for count in (10, 1000, 10_000):
            project, times = Path(scratch, f"project{count}"), []
            project.mkdir()
            for detach in (False, True):
                # New contents, or Ray would skip the upload.
                for number in range(count):
                    (project / f"{number}.bin").write_bytes(os.urandom(10_240))
                job = ("steps=256", "eval.episodes=0", f"output={scratch}/run{count}{detach}", f"detach={detach}")
                times.insert(0, command("submit.py", f"address={address}", *job, cwd=project))
            # The detached job must not slow the next one down.
            deadline = time.monotonic() + 120
            while not Path(scratch, f"run{count}True", "rewards.png").exists() and time.monotonic() < deadline:
                time.sleep(1)
            row(f"{count:,} files", *times)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (training, worlds, replicas, algorithms, afterwards, submission)}
    for name in options(__doc__, list(parts), with_peers=True).only:
        parts[name]()
