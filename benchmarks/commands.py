"""Whole commands, start-up included."""

import subprocess
import tempfile
import time

from harness import RUN, gymwire, heading, options, overrides_for, peer, row
from workloads import WORKLOADS


def seconds(*arguments: str) -> str:
    started = time.perf_counter()
    subprocess.run([*RUN, *arguments], capture_output=True, check=False)
    return f"{time.perf_counter() - started:.1f} s"


def start_up() -> None:
    row("`--help`", seconds("--help"))
    row("a misspelt setting", seconds("stpes=1"))
    row("a misspelt `algo` argument", seconds("algo.gama=1"))
    for seed in range(3):
        job = gymwire(f"seed={seed}", "eval.episodes=20")
        score = job.summary["eval_mean_reward"]
        row(
            f"the default job, seed {seed}",
            f"{job.command_s:.1f} s, first update at {job.first_step_s:.1f} s, score {score:g}",
        )


def zoo() -> None:
    overrides = [*overrides_for(WORKLOADS["zoo"], ""), "steps=500000", "eval.episodes=20"]
    stock = peer("sb3", "zoo", "-", 500_000).command_s
    row("500,000 steps of `zoo`, stock SB3", f"{stock:.1f} s")
    with tempfile.TemporaryDirectory() as empty:
        # Gymwire has no cache of its own. Cold means no Python bytecode and no font cache.
        for label, environment in (("warm", {}), ("cold", {"PYTHONPYCACHEPREFIX": empty, "MPLCONFIGDIR": empty})):
            ours = gymwire(*overrides, **environment).command_s
            row(f"the same in Gymwire, {label}", f"{ours:.1f} s, {stock / ours:.1f}x")


if __name__ == "__main__":
    parts = {"start-up": start_up, "zoo": zoo}
    given = options(__doc__, list(parts), with_peers=True)
    heading("Command", "Time")
    for name in given.only:
        parts[name]()
