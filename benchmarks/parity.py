"""Scores of the presets beside stock SB3's, on the same 100 evaluation seeds."""

import statistics
import sys

from harness import gymwire, heading, options, row
from stock_scores import EVAL_SEEDS, EXPERIMENTS, SEEDS, stored_scores

# For the task that only the benchmarks have.
WITHOUT_PRESET = {
    "recurrent_ppo_recall": (
        *("env.id=workloads:Recall", "algo=recurrent_ppo", "steps=30000", "algo.n_steps=64", "algo.batch_size=256"),
        *("algo.n_epochs=4", "algo.learning_rate=1e-2", "algo.ent_coef=0.01"),
        "algo.policy_kwargs={lstm_hidden_size:32,net_arch:[]}",
    )
}
GAPS = {"ppo_acrobot": 10, "maskable_ppo_taxi": 2, "recurrent_ppo_recall": 0.1}

if __name__ == "__main__":
    given, short = options(__doc__, list(EXPERIMENTS)), False
    heading("Experiment", "Gymwire, by seed", "Stock SB3, by seed", "Gymwire's median", "SB3's median", "Allowed gap")
    for name in given.only:
        evaluation = f"eval.episodes={len(EVAL_SEEDS)}", f"eval.seed={EVAL_SEEDS[0]}"
        overrides = WITHOUT_PRESET.get(name, [f"experiment={name}"])
        ours = [gymwire(*overrides, f"seed={seed}", *evaluation).summary["eval_mean_reward"] for seed in SEEDS]
        stock, gap = stored_scores(name, list(SEEDS)), GAPS.get(name, 25)
        medians = [statistics.median(scores) for scores in (ours, stock)]
        listed = [", ".join(f"{score:.4g}" for score in scores) for scores in (ours, stock)]
        row(name, *listed, *(f"{median:.4g}" for median in medians), str(gap))
        short |= medians[0] < medians[1] - gap
    sys.exit(short)
