"""Steps per second beside SB3, SBX and RLlib. A full run also redraws docs/speed.png."""

import os

from harness import HERE, Result, gymwire, heading, options, overrides_for, peer, row, simulator
from matplotlib.figure import Figure
from workloads import WORKLOADS

NAMES = {"gymwire": "Gymwire", "sb3": "SB3", "sbx": "SBX", "rllib": "RLlib"}


def at_its_best(key: str, name: str, url: str) -> Result:
    """One torch thread is the faster on small networks. On the larger ones, all of them get a try too."""
    counts = {1, os.cpu_count()} if name in ("dqn", "sac", "images") else {1}
    return max((peer(key, name, url, threads=count) for count in counts), key=lambda result: result.steps_per_second)


def plot(results: dict[str, dict[str, Result]]) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    for place, (key, label) in enumerate(NAMES.items()):
        ratios = {
            at + (place - 1.5) / 5: runs[key].steps_per_second / runs["sb3"].steps_per_second
            for at, runs in enumerate(results.values())
            if key in runs
        }
        bars = axes.bar(list(ratios), list(ratios.values()), 0.2, label=label)
        if key == "gymwire":
            axes.bar_label(bars, fmt="%.1f")
    axes.set(xticks=range(len(results)), xticklabels=list(results), ylabel="steps/s, as a multiple of SB3's")
    axes.legend()
    figure.savefig(HERE.parent / "docs" / "speed.png", dpi=100)


if __name__ == "__main__":
    given, results = options(__doc__, list(WORKLOADS), with_peers=True), {}
    heading("Workload", *NAMES.values(), "Against the fastest", "Target", "MiB, Gymwire", "MiB, SB3")
    for name in given.only:
        workload = WORKLOADS[name]
        with simulator(given.simulator) as url:
            ours = peer("ray-vec-env", name, url) if name == "vec-env" else gymwire(*overrides_for(workload, url))
            peers = {key: at_its_best(key, name, url) for key in workload.peers}
        runs = results[name] = {"gymwire": ours, **peers}
        ratio = ours.steps_per_second / max(result.steps_per_second for result in peers.values())
        speeds = [runs[key].steps_per_second if key in runs else "" for key in NAMES]
        row(name, *speeds, f"{ratio:.2f}x", f"{workload.target}x", ours.memory_mib, peers["sb3"].memory_mib)
    if len(results) == len(WORKLOADS):
        plot(results)
