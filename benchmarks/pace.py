"""`pace=free` beside what the wire allows, the asynchronous peers, and `pace=even`."""

import dataclasses
import json
import subprocess
import sys

from harness import HERE, Result, gymwire, heading, options, overrides_for, peer, row, simulator
from workloads import ALL, PACED, WIRE, WIRE_PENDULUM, Workload

ACTIONS = {
    WIRE: {"action_type": "cartpole.push", "direction": "left"},
    WIRE_PENDULUM: {"action_type": "pendulum.turn", "torque": 0},
}
IN_PROCESS = ("zoo", "wide", "images")
IDLE_CALLBACK = "callbacks=[{_target_:stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes,max_episodes:1e9}]"


def ceiling(workload: Workload, url: str) -> float:
    command = [sys.executable, HERE / "ceiling.py", url, str(workload.replicas), json.dumps(ACTIONS[workload.env])]
    return float(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout)


def cpu_us(result: Result | None) -> float | str:
    return result.cpu_s_per_step * 1e6 if result else ""


def on_the_wire(name: str, script: str | None) -> None:
    workload = ALL[name]
    with simulator(script, *workload.simulator) as url:
        allowed = ceiling(workload, url)
        ours = gymwire(*overrides_for(workload, url), "pace=free")
        theirs = peer("sample-factory", name, url) if workload.algo == "PPO" else None
    share = ours.steps_per_second * (1 + ours.episodes_per_step) / allowed
    if workload.algo == "SAC":
        in_process = dataclasses.replace(workload, env="Pendulum-v1")
        own_speed = gymwire(*overrides_for(in_process, ""), "workers.count=0").steps_per_second
        allowed, share = min(allowed, own_speed), max(share, ours.steps_per_second / own_speed)
    against = (
        (theirs.steps_per_second, f"{ours.steps_per_second / theirs.steps_per_second:.2f}x") if theirs else ("", "")
    )
    shares = f"{ours.steps_per_second / allowed:.0%}", f"{share:.0%}"
    row(name, ours.steps_per_second, allowed, *shares, *against, cpu_us(ours), cpu_us(theirs))


def in_process(name: str) -> None:
    workload = ALL[name]
    paces = [["pace=free"], [IDLE_CALLBACK]]
    ours = [gymwire(*overrides_for(workload, ""), *pace).steps_per_second for pace in paces]
    peers = ("sbx", "sample-factory") if "sbx" in workload.peers and name in IN_PROCESS else ("sb3",)
    theirs = {key: peer(key, name, threads=2 if name == "images" else 1).steps_per_second for key in peers}
    speeds = (theirs.get(key, "") for key in ("sb3", "sbx", "sample-factory"))
    row(name, *ours, *speeds, *(f"{speed / max(theirs.values()):.2f}x" for speed in ours))


if __name__ == "__main__":
    wired = ["wire-64", "wire-256", "lstm-64", *PACED]
    given = options(__doc__, [*wired, *IN_PROCESS, "DQN"], with_peers=True, with_sample_factory=True)
    if names := [name for name in given.only if name in wired]:
        shares = ("Ceiling", "Of it", "With resets")
        heading("Workload", "Gymwire", *shares, "Sample Factory", "Ratio", "CPU µs, Gymwire", "CPU µs, Sample Factory")
        for name in names:
            on_the_wire(name, given.simulator)
    if names := [name for name in given.only if name not in wired]:
        heading(
            "Workload", "Free", "Even, with a callback", "SB3", "SBX", "Sample Factory", "Free, ratio", "Even, ratio"
        )
        for name in names:
            in_process(name)
