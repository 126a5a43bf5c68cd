"""rewards.png."""

import csv
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..folder import replacing

MAX_POINTS = 5000


def plot_rewards(folder: Path, title: str, evaluations: Sequence[Sequence[float]]) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    with (folder / "episodes.csv").open(encoding="utf-8", newline="") as table:
        # A run that began in format 1 may have episodes whose own reward is not known.
        lines = [(row[0], row[3]) for row in csv.reader(table) if row[3]][1:]
    if lines:
        steps, rewards = np.array(lines, float).T
        shown = slice(None, None, len(steps) // MAX_POINTS + 1)
        window = min(max(len(steps) // 20, 1), 100)
        totals, ends = np.concatenate([[0], rewards.cumsum()]), np.arange(1, len(steps) + 1)
        means = (totals[ends] - totals[np.maximum(ends - window, 0)]) / np.minimum(ends, window)
        axes.plot(steps[shown], rewards[shown], ".", markersize=3, alpha=0.25, color="C0", label="training episode")
        axes.plot(steps[shown], means[shown], color="C0", label=f"mean of the last {window}")
    if evaluations:
        axes.plot(*np.transpose(evaluations), "o-", color="C1", label="evaluation")
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="steps", ylabel="episode reward")
    axes.grid(alpha=0.3)
    if lines or evaluations:
        axes.legend()
    with replacing(folder / "rewards.png") as file, warnings.catch_warnings(action="ignore"):
        figure.savefig(file, dpi=110, format="png")
