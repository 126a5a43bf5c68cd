"""Worlds with many agents, beside a lock-step SB3 VecEnv on the same connections, and beside SBX on EnvPool."""

import statistics

from harness import gymwire, heading, options, overrides_for, peer, row, simulator
from workloads import CROWDS, ENV_POOL


def overrides(name: str, url: str) -> list[str]:
    workload = CROWDS[name]
    words = overrides_for(workload, url)
    if workload.env == ENV_POOL:
        words = [word for word in words if not word.startswith("env.replicas=")]
        words += ["env.kwargs.task_id=CartPole-v1", f"env.kwargs.num_envs={workload.replicas}", "env.replicas=1"]
    return words


if __name__ == "__main__":
    given = options(__doc__, list(CROWDS), with_peers=True)
    heading("Workload", "Even", "Free", "Peer", "Even, ratio", "Free, ratio")
    for name in given.only:
        (rival,), turns = CROWDS[name].peers, []
        with simulator(given.simulator, *CROWDS[name].simulator) as url:
            for _ in range(given.turns):
                ours = [gymwire(*overrides(name, url), f"pace={pace}") for pace in ("even", "free")]
                turns.append([result.steps_per_second for result in (*ours, peer(rival, name, url))])
        even, free, theirs = map(statistics.median, zip(*turns, strict=True))
        row(name, even, free, f"{rival.upper()}, {theirs:,.0f}", f"{even / theirs:.2f}x", f"{free / theirs:.2f}x")
