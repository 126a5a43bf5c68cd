"""A million steps on a faulty simulator while workers are killed, with every stored row checked."""

import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from harness import gymwire, heading, options, row, simulator
from stable_baselines3.common.callbacks import BaseCallback
from workloads import memory_mib

from gymwire.envs.examples.ledger import wrong_rows
from gymwire.workers.worker import Worker

STEPS, KILLS = 1_000_000, 12
FAULTS = ("--drop", 0.001, "--garble", 0.0005, "--stall", 0.00001, "--stall-s", 2)


class Tormentor(BaseCallback):
    """Kills a worker in the middle of a fragment now and then, samples resources, and checks the buffer at the end."""

    def __init__(self, report: str, pace: str) -> None:
        super().__init__()
        self.report, self.pace, self.killed_at = Path(report), pace, None
        self.recoveries, self.samples = [], []

    def _on_rollout_start(self) -> None:
        if (
            self.model.num_timesteps >= (len(self.recoveries) + 1) * STEPS // (KILLS + 1)
            and len(self.recoveries) < KILLS
        ):
            learner = psutil.Process()
            descriptors = sum(process.num_fds() for process in (learner, *learner.children(recursive=True)))
            self.samples.append((memory_mib(learner), descriptors))
            pool = self.training_env.unwrapped.pool
            number = len(self.recoveries) % 2
            ((pid,),) = pool.call(Worker.apply, lambda _: os.getpid(), own={number: (pool.shards[number][:1],)})
            threading.Timer(0.01, psutil.Process(pid).kill).start()
            self.killed_at = time.monotonic()

    def _on_rollout_end(self) -> None:
        if self.killed_at:
            self.recoveries.append(time.monotonic() - self.killed_at)
            self.killed_at = None

    def _on_training_start(self) -> None:
        # Touch the buffer's pages now, so that filling it does not look like a leak.
        for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
            getattr(self.model.replay_buffer, name).fill(0)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        buffer = self.model.replay_buffer
        rows = slice(buffer.size())
        ended, timeouts = buffer.dones[rows] == 1, buffer.timeouts[rows] == 1
        stored = (
            buffer.observations[rows],
            buffer.actions[rows, :, 0],
            buffer.rewards[rows],
            buffer.next_observations[rows],
        )
        wrong = wrong_rows(*stored, ended & ~timeouts, ended, "episodes" if self.pace == "even" else "none")
        found = {"rows": wrong.size, "wrong": int(wrong.sum()), "recoveries": self.recoveries, "samples": self.samples}
        self.report.write_text(json.dumps(found))


def soak(pace: str, script: str | None) -> int:
    """Returns the number of wrong rows."""
    with simulator(script, "ledger", *FAULTS, latency_ms=1) as url, tempfile.NamedTemporaryFile() as report:
        overrides = ["env=ledger", "env.launch=null", f"env.connection.url={url}", "env.replicas=64", "env.timeout_s=1"]
        overrides += ["algo=dqn", "algo.train_freq=64", "algo.gradient_steps=8", f"algo.buffer_size={STEPS * 11 // 10}"]
        tormentor = f"callbacks=[{{_target_:soak.Tormentor,report:{report.name},pace:{pace}}}]"
        job = gymwire(*overrides, f"steps={STEPS}", f"pace={pace}", tormentor)
        found = json.load(report)
    heading(f"Soak with pace={pace}", "Result")
    row("rows checked", f"{found['rows']:,}")
    row("wrong rows", found["wrong"])
    row("faults", ", ".join(f"{count:,} {kind}" for kind, count in job.summary["faults"].items()))
    row("from a kill until the next rollout is full", f"at most {max(found['recoveries']):.1f} s")
    for at, label in enumerate(("MiB before each kill", "file descriptors before each kill")):
        row(label, ", ".join(f"{sample[at]:.0f}" for sample in found["samples"]))
    return found["wrong"]


if __name__ == "__main__":
    given = options(__doc__, ["even", "free"])
    sys.exit(bool(sum(soak(pace, given.simulator) for pace in given.only)))
