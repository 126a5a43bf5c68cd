"""The seconds from a command's start until its policy scores 475 on CartPole, with one connection in eight slow.

Each trainer stores its policy after every update. They are scored afterwards, so that no trainer pays for that.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np
from harness import gymwire, heading, options, overrides_for, peer, row, simulator
from stable_baselines3.common.callbacks import BaseCallback
from workloads import LEARNING, SNAPSHOTS, keep_snapshot, policy_layers

SCORE, EPISODES, TURNS = 475, 20, 3
(NAME,) = LEARNING


class Snapshots(BaseCallback):
    def _on_rollout_start(self) -> None:
        keep_snapshot(policy_layers(self.model))

    def _on_step(self) -> bool:
        return True


def is_solved(layers: list[np.ndarray]) -> bool:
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


def seconds_until_solved(train: Callable[[], object]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ[SNAPSHOTS], start = folder, time.time()
        train()
        solved = (file for file in sorted(Path(folder).iterdir()) if is_solved(list(np.load(file).values())))
        return next((float(file.stem) - start for file in solved), float("inf"))


if __name__ == "__main__":
    given = options(__doc__, ["gymwire", "sample-factory", "sb3"], with_peers=True, with_sample_factory=True)
    heading("Trainer", "Seconds, by turn", "Median")
    with simulator(given.simulator, *LEARNING[NAME].simulator) as url:
        ours = [*overrides_for(LEARNING[NAME], url), "pace=free", "callbacks=[{_target_:time_to_score.Snapshots}]"]
        for trainer in given.only:
            times = []
            for turn in range(TURNS):
                os.environ["PEER_SEED"] = str(turn)
                times.append(
                    seconds_until_solved(
                        lambda: gymwire(*ours, f"seed={turn}") if trainer == "gymwire" else peer(trainer, NAME, url)  # noqa: B023
                    )
                )
            row(trainer, ", ".join(f"{each:.1f}" for each in times), f"{statistics.median(times):.1f}")
