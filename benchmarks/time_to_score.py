"""The seconds from a command's start until its policy scores 475 on CartPole, with one connection in eight slow.

Each trainer stores its policy after every update. They are scored at the lowest priority, so that no trainer pays.
"""

import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
from harness import gymwire, heading, options, overrides_for, peer, row, simulator
from stable_baselines3.common.callbacks import BaseCallback
from workloads import LEARNING, SNAPSHOTS, is_solved, keep_snapshot, policy_layers

SCORE, EPISODES = 475, 20
(NAME,) = LEARNING


class Snapshots(BaseCallback):
    def _on_rollout_start(self) -> None:
        keep_snapshot(policy_layers(self.model))

    def _on_step(self) -> bool:
        return not is_solved()


def reaches_score(layers: list[np.ndarray]) -> bool:
    """By the policy's most likely actions."""
    env, lost = gymnasium.make("CartPole-v1"), 0.0
    for seed in range(EPISODES):
        values, is_over, total = env.reset(seed=seed)[0], False, 0.0
        while not is_over:
            for weight, bias in zip(layers[:-2:2], layers[1:-2:2], strict=True):
                values = np.tanh(weight @ values + bias)
            values, reward, *endings, _ = env.step(int(np.argmax(layers[-2] @ values + layers[-1])))
            total, is_over = total + reward, any(endings)
        if (lost := lost + 500 - total) > (500 - SCORE) * EPISODES:
            return False
    return True


def first_solved_at(folder: Path, is_over: threading.Event) -> float:
    """The time of the first snapshot that reaches the score. The trainer is then told to stop."""
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
    while True:
        is_last_look = is_over.wait(1)
        for file in sorted(folder.glob("*.npz")):
            if reaches_score(list(np.load(file).values())):
                (folder / "solved").touch()
                return float(file.stem)
            file.unlink()
        if is_last_look:
            return float("inf")


def seconds_until_solved(train: Callable[[], object]) -> float:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as scorer:
        os.environ[SNAPSHOTS], start, is_over = folder, time.time(), threading.Event()
        solved_at = scorer.submit(first_solved_at, Path(folder), is_over)
        try:
            train()
        finally:
            is_over.set()
        return solved_at.result() - start


if __name__ == "__main__":
    given = options(__doc__, ["gymwire", "sample-factory", "sb3"], with_peers=True, with_sample_factory=True)
    heading("Trainer", "Seconds, by turn", "Median")
    with simulator(given.simulator, *LEARNING[NAME].simulator) as url:
        ours = [*overrides_for(LEARNING[NAME], url), "pace=free", "callbacks=[{_target_:time_to_score.Snapshots}]"]
        for trainer in given.only:
            times = []
            for turn in range(given.turns):
                os.environ["PEER_SEED"] = str(turn)
                times.append(
                    seconds_until_solved(
                        lambda: gymwire(*ours, f"seed={turn}") if trainer == "gymwire" else peer(trainer, NAME, url)  # noqa: B023
                    )
                )
            row(trainer, ", ".join(f"{each:.1f}" for each in times), f"{statistics.median(times):.1f}")
