"""Scores of the presets beside stock SB3's, on the same 100 evaluation seeds."""

import statistics
import sys

from harness import gymwire, heading, options, row
from stock_scores import EVAL_SEEDS, SEEDS, ZOO, stored_scores

if __name__ == "__main__":
    given, short = options(__doc__, list(ZOO)), False
    heading("Experiment", "Gymwire, by seed", "Stock SB3, by seed", "Gymwire's median", "SB3's median", "Allowed gap")
    for name in given.only:
        evaluation = f"eval.episodes={len(EVAL_SEEDS)}", f"eval.seed={EVAL_SEEDS[0]}"
        ours = [
            gymwire(f"experiment={name}", f"seed={seed}", *evaluation).summary["eval_mean_reward"] for seed in SEEDS
        ]
        stock, gap = stored_scores(name, list(SEEDS)), 10 if "acrobot" in name else 25
        medians = [statistics.median(scores) for scores in (ours, stock)]
        listed = [", ".join(f"{score:.1f}" for score in scores) for scores in (ours, stock)]
        row(name, *listed, *(f"{median:.1f}" for median in medians), gap)
        short |= medians[0] < medians[1] - gap
    sys.exit(short)
