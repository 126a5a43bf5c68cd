"""Scores with `pace=free` on an unevenly timed wire, beside those with `pace=even` after as many steps."""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import ENV_CLASSES, gymwire, heading, options, row, simulator
from workloads import WIRE, WIRE_PENDULUM

SEEDS, GAP, REPLICAS = range(5), 25, 8
# The Zoo's settings, with its rollouts spread over eight replicas.
EXPERIMENTS = {
    "ppo_cartpole": (WIRE, "cartpole", []),
    "ppo_pendulum": (WIRE_PENDULUM, "pendulum", ["algo.n_steps=512"]),
    "dqn_cartpole": (WIRE, "cartpole", ["algo.train_freq=32"]),
    "sac_pendulum": (WIRE_PENDULUM, "pendulum", []),
}


def score(name: str, pace: str, seed: int, script: str | None) -> float:
    """An even pace gives the same weights whatever the timing, so it is spared the delays."""
    env, task, more = EXPERIMENTS[name]
    with simulator(script, task, "--slow-every", REPLICAS, latency_ms=2 * (pace == "free")) as url:
        overrides = [f"env.id={ENV_CLASSES[env]}", f"env.connection.url={url}", f"env.replicas={REPLICAS}", *more]
        overrides += [f"pace={pace}", f"seed={seed}", "eval.episodes=40", "workers.count=0" * (pace == "even")]
        return gymwire(f"experiment={name}", *filter(None, overrides), OMP_NUM_THREADS="1").summary["eval_mean_reward"]


if __name__ == "__main__":
    given, short = options(__doc__, list(EXPERIMENTS)), False
    heading("Experiment", "Free, by seed", "Even, by seed", "Free, median", "Even, median", "Allowed gap")
    # Nothing here is timed.
    with ThreadPoolExecutor(3) as threads:
        futures = {
            name: [
                [threads.submit(score, name, pace, seed, given.simulator) for seed in SEEDS]
                for pace in ("free", "even")
            ]
            for name in given.only
        }
        for name, by_pace in futures.items():
            scores = [[future.result() for future in by_seed] for by_seed in by_pace]
            free, even = map(statistics.median, scores)
            row(name, *(", ".join(f"{one:.4g}" for one in each) for each in scores), f"{free:.4g}", f"{even:.4g}", GAP)
            short |= free < even - GAP
    sys.exit(short)
