"""Steps per second beside SB3, SBX and RLlib. A full run also redraws docs/speed.png."""

import statistics
from collections import defaultdict

from harness import HERE, Result, gymwire, heading, options, overrides_for, peer, peer_at_its_best, row, simulator
from matplotlib.figure import Figure
from workloads import WIRE, WORKLOADS

NAMES = {"gymwire": "Gymwire", "sb3": "SB3", "sbx": "SBX", "rllib": "RLlib"}


def measure(name: str, script: str | None, turns: int) -> dict[str, list[Result]]:
    """In turns, since a machine's speed drifts. One does for RLlib, far behind, and for peers that wait on the wire."""
    workload, runs = WORKLOADS[name], defaultdict(list)
    with simulator(script) as url:
        for turn in range(turns):
            ours = peer("ray-vec-env", name, url) if name == "vec-env" else gymwire(*overrides_for(workload, url))
            runs["gymwire"].append(ours)
            for key in workload.peers:
                if not (turn and (key == "rllib" or workload.env == WIRE)):
                    runs[key].append(peer_at_its_best(key, name, url))
    return runs


def plot(results: dict[str, dict[str, float]]) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    for place, (key, label) in enumerate(NAMES.items()):
        ratios = {
            at + (place - 1.5) / 5: runs[key] / runs["sb3"] for at, runs in enumerate(results.values()) if key in runs
        }
        bars = axes.bar(list(ratios), list(ratios.values()), 0.2, label=label)
        if key == "gymwire":
            axes.bar_label(bars, fmt="%.1f")
    axes.set(xticks=range(len(results)), xticklabels=list(results), ylabel="steps/s, as a multiple of SB3's")
    axes.legend()
    figure.savefig(HERE.parent / "docs" / "speed.png", dpi=100)


if __name__ == "__main__":
    given, results = options(__doc__, list(WORKLOADS), with_peers=True), {}
    heading("Workload", *NAMES.values(), "Against the fastest", "MiB, Gymwire", "MiB, SB3")
    for name in given.only:
        runs = measure(name, given.simulator, given.turns)
        speeds = {key: [result.steps_per_second for result in turns] for key, turns in runs.items()}
        medians = results[name] = {key: statistics.median(turns) for key, turns in speeds.items()}
        fastest = max(WORKLOADS[name].peers, key=medians.get)
        row(
            name,
            *(medians.get(key, "") for key in NAMES),
            f"{medians['gymwire'] / medians[fastest]:.2f}x",
            *(runs[key][0].memory_mib for key in ("gymwire", "sb3")),
        )
    if len(results) == len(WORKLOADS):
        plot(results)
