"""`pace=free` beside what the wire allows, the asynchronous peers, and `pace=even`."""

import dataclasses
import json
import statistics
import subprocess
import sys

from harness import HERE, Result, gymwire, heading, options, overrides_for, peer, row, simulator
from workloads import ALL, PACED, WIRE, WIRE_PENDULUM, Workload

ACTIONS = {
    WIRE: {"action_type": "cartpole.push", "direction": "left"},
    WIRE_PENDULUM: {"action_type": "pendulum.turn", "torque": 0},
}
ASYNCHRONOUS = ("sample-factory", "torchrl")
# With their peers, the fastest first.
IN_PROCESS = {"zoo": ("sbx", "sample-factory"), "wide": ("sbx", "sample-factory"), "DQN": ("sb3",), "atari": ("sb3",)}
IDLE_CALLBACK = "callbacks=[{_target_:stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes,max_episodes:1e9}]"


def ceiling(workload: Workload, url: str) -> float:
    command = [sys.executable, HERE / "ceiling.py", url, str(workload.replicas), json.dumps(ACTIONS[workload.env])]
    return float(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout)


def on_the_wire(name: str, script: str | None) -> None:
    workload = ALL[name]
    with simulator(script, *workload.simulator) as url:
        allowed = ceiling(workload, url)
        ours = gymwire(*overrides_for(workload, url), "pace=free")
        peers = [peer(key, name, url) for key in ASYNCHRONOUS if workload.algo == "PPO"]
    share = ours.steps_per_second * (1 + ours.episodes_per_step) / allowed
    if workload.algo == "SAC":
        in_process = dataclasses.replace(workload, env="Pendulum-v1")
        own_speed = gymwire(*overrides_for(in_process, ""), "workers.count=0").steps_per_second
        allowed, share = min(allowed, own_speed), max(share, ours.steps_per_second / own_speed)
    against = [""] * 4
    if peers:
        speeds = [each.steps_per_second for each in peers]
        against = [*speeds, f"{ours.steps_per_second / max(speeds):.2f}x", peers[0].cpu_s_per_step * 1e6]
    shares = f"{ours.steps_per_second / allowed:.0%}", f"{share:.0%}"
    row(name, ours.steps_per_second, allowed, *shares, *against, ours.cpu_s_per_step * 1e6)


def in_process(name: str, turns: int) -> None:
    """In turns, since a machine's speed drifts. One does for Sample Factory, which is far behind."""
    overrides, (fastest, *others) = overrides_for(ALL[name], ""), IN_PROCESS[name]

    def turn() -> list[Result]:
        ours = gymwire(*overrides, "pace=free"), gymwire(*overrides, IDLE_CALLBACK)
        return [*ours, peer(fastest, name, threads=2 if name == "atari" else 1)]

    by_trainer = zip(*(turn() for _ in range(turns)), strict=True)
    *ours, speed = (statistics.median(result.steps_per_second for result in results) for results in by_trainer)
    theirs = {fastest: speed} | {key: peer(key, name).steps_per_second for key in others}
    speeds = (theirs.get(key, "") for key in ("sb3", "sbx", "sample-factory"))
    row(name, *ours, *speeds, *(f"{speed / max(theirs.values()):.2f}x" for speed in ours))


if __name__ == "__main__":
    wired = ["wire-64", "wire-256", "lstm-64", *PACED]
    given = options(__doc__, [*wired, *IN_PROCESS], with_peers=True, with_sample_factory=True)
    if names := [name for name in given.only if name in wired]:
        against = ("Sample Factory", "TorchRL", "Ratio", "CPU µs, Sample Factory")
        heading("Workload", "Gymwire", "Ceiling", "Of it", "With resets", *against, "CPU µs, Gymwire")
        for name in names:
            on_the_wire(name, given.simulator)
    if names := [name for name in given.only if name in IN_PROCESS]:
        heading(
            "Workload", "Free", "Even, with a callback", "SB3", "SBX", "Sample Factory", "Free, ratio", "Even, ratio"
        )
        for name in names:
            in_process(name, given.turns)
