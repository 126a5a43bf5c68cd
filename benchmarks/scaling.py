"""More workers, more replicas and dropped connections, on a simulator that takes 20 ms to reply."""

import dataclasses

from harness import Result, gymwire, heading, options, overrides_for, row, simulator
from workloads import WORKLOADS


def wire(url: str, replicas: int, *overrides: str, iterations: int = 5) -> Result:
    workload = dataclasses.replace(WORKLOADS["wire-64"], replicas=replicas, steps=replicas * 128, longer=iterations)
    return gymwire(*overrides_for(workload, url), *overrides)


def workers(script: str | None) -> None:
    heading("Workers", "Replicas each", "Steps/s", "Of linear")
    with simulator(script) as url:
        for share in (8, 16):
            speeds = {}
            for count in (1, 2, 4, 8):
                speeds[count] = wire(url, share * count, f"workers.count={count}").steps_per_second
                row(count, share, speeds[count], f"{speeds[count] / speeds[1] / count:.0%}")


def learner(_: str | None) -> None:
    """The learner's own costs, on an env so cheap that workers hardly keep it waiting."""
    heading("Workers", "Steps per iteration", "Updates, ms", "Transport, filling and logs, ms")
    for count, n_steps in ((1, 4), (8, 4), (1, 128)):
        workload, iterations = WORKLOADS["wide"], 2400 // (n_steps + 4)
        steps = workload.replicas * n_steps
        changes = f"workers.count={count}", f"algo.n_steps={n_steps}", f"algo.batch_size={min(steps, 2048)}"
        seconds = gymwire(*overrides_for(workload, ""), *changes, f"steps={steps * iterations}").summary["seconds"]
        row(count, steps, *(f"{seconds[part] / iterations * 1000:.1f}" for part in ("updates", "other")))


def replicas(script: str | None) -> None:
    heading("Replicas", "Steps/s", "MiB")
    with simulator(script) as url:
        for count in (256, 1024):
            result = wire(url, count, iterations=4)
            row(count, result.steps_per_second, result.memory_mib)


def drops(script: str | None) -> None:
    heading("wire-64 with `--drop`", "Steps/s", "Faults")
    for share in (0, 0.001):
        with simulator(script, "cartpole", "--drop", share) as url:
            result = wire(url, 64, iterations=8)
        row(str(share), result.steps_per_second, sum(result.summary["faults"].values()))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (workers, learner, replicas, drops)}
    given = options(__doc__, list(parts))
    for name in given.only:
        parts[name](given.simulator)
