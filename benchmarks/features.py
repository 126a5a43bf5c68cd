"""Each feature through the interface that users call, small and about ten times larger."""

import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import HERE, gymwire, heading, options, row
from messages import microseconds

from gymwire.envs.examples.cartpole import CartState
from gymwire.train import load_policy

PPO = ("algo.n_steps=128", "algo.batch_size=256", "algo.n_epochs=4")
TRAINING = {
    "WebSocket, flat messages": ("env=cartpole_ws",),
    "child process, nested messages and mixed actions": ("env=crane",),
    "TCP, text": ("env=helpdesk",),
    "TCP, audio": ("env=notes",),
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
    heading("PPO, steps/s", "8 replicas", "80 replicas")
    for label, overrides in TRAINING.items():
        sizes = [("env.replicas=8", "steps=10240"), ("env.replicas=80", "steps=30720")]
        row(label, *(gymwire(*overrides, *PPO, *size).steps_per_second for size in sizes))


def timed(function: Callable[[], Any]) -> str:
    started = time.perf_counter()
    function()
    return f"{time.perf_counter() - started:.2f} s"


def command(launcher: str, *arguments: str) -> str:
    words = [sys.executable, HERE.parent / "train" / launcher, *arguments]
    return timed(functools.partial(subprocess.run, words, check=True, capture_output=True))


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


if __name__ == "__main__":
    parts = {part.__name__: part for part in (training, afterwards)}
    for name in options(__doc__, list(parts)).only:
        parts[name]()
