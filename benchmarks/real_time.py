"""The periods of 50 ms that pass without an action, through long updates, checkpoints and evaluations."""

import csv
import tempfile
from pathlib import Path

from harness import gymwire, heading, options, row, simulator

from gymwire.envs import Action, Observe
from gymwire.envs.examples.cartpole import CartPole

PERIOD_MS, TICK_MS = 50, 10
N_STEPS, UPDATES = 64, 9
# Worlds, workers, and the epochs that make an update last about a second.
CASES = {"one": (1, 1, 800), "one-without-ray": (1, 0, 800), "sixteen": (16, 2, 50)}


class Watched(CartPole.REGISTER_OBSERVES[0]):
    idle: int


class Strict(CartPole):
    """Its reward counts the periods that the world itself has seen pass without a request."""

    REGISTER_OBSERVES: list[type[Observe]] = [Watched]

    def reward(self, observe: Watched, action: Action) -> float:
        periods, rest = divmod(observe.idle * TICK_MS, PERIOD_MS)
        return periods >= 2 and not rest


if __name__ == "__main__":
    given = options(__doc__, list(CASES))
    heading(
        "Worlds", "Workers", "Update, s", "Periods", "Missed", "Missed, as the world saw it", "Frame age, ms", "Worst"
    )
    for name in given.only:
        worlds, workers, epochs = CASES[name]
        with (
            simulator(given.simulator, "treadmill", "--tick-ms", TICK_MS) as url,
            tempfile.TemporaryDirectory() as scratch,
        ):
            env = ["env.id=real_time.py:Strict", f"env.connection.url={url}", f"env.period_s={PERIOD_MS / 1000}"]
            algo = [f"algo.n_steps={N_STEPS}", f"algo.n_epochs={epochs}", "algo.policy_kwargs.net_arch=[256,256]"]
            steps = worlds * N_STEPS * UPDATES
            often = ["checkpoint.every_s=5", f"eval.every={steps // 3}", "eval.episodes=2"]
            sizes = [f"env.replicas={worlds}", f"workers.count={workers}", f"steps={steps}"]
            summary = gymwire(*env, *algo, *often, *sizes, output=Path(scratch, "run")).summary
            with open(f"{scratch}/run/episodes.csv") as file:
                seen = sum(float(episode["reward"]) for episode in csv.DictReader(file))
        figures, update_s = summary["real_time"], summary["seconds"]["updates"] / UPDATES
        ages = (f"{figures[f'frame_age_{which}_ms']:.1f}" for which in ("mean", "max"))
        row(worlds, workers, f"{update_s:.2f}", f"{figures['periods']:,}", figures["missed_periods"], seen, *ages)
