"""Every algorithm learns a toy task on Ray workers, and runs are repeatable."""

import numpy as np
import pytest
from support import SHARED, rows_of, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gymwire.train import load_policy
from gymwire.train.config.groups import options

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]

CONTINUOUS = ("env.kwargs.continuous=true", "algo.policy_kwargs.net_arch=[32,32]", "algo.batch_size=64", "steps=1000")


@pytest.mark.parametrize(
    "overrides",
    [
        ("algo=ppo", "algo.n_steps=32", "steps=2500", "normalize=true", "env.kwargs.scale=1000"),
        ("algo=ppo", "algo.n_steps=32", "steps=2500", "algo.policy_kwargs.features_extractor_class=toys.Branching"),
        ("algo=a2c", "steps=3000"),
        ("algo=dqn", "steps=1500", "normalize=true", "env.kwargs.scale=1000"),
        ("algo=sac", *CONTINUOUS),
        ("algo=td3", *CONTINUOUS),
        ("algo=ddpg", *CONTINUOUS, "algo.train_freq=[1,episode]", "algo.gradient_steps=-1", "env.replicas=1"),
        ("algo=tqc", *CONTINUOUS, "steps=600"),
        ("algo=crossq", *CONTINUOUS, "algo.learning_rate=1e-3", "algo.policy_delay=1"),
        ("algo=qrdqn", "steps=1500", "algo.exploration_fraction=0.3", "algo.policy_kwargs.n_quantiles=8"),
        ("algo._target_=sb3_contrib.TRPO", "algo.n_steps=32", "steps=2500"),
        ("algo=toys:OwnPPO", "algo.n_steps=32", "steps=2000"),
    ],
    ids=lambda overrides: overrides[0],
)
def test_each_algorithm_learns(overrides):
    workers = 1 if "env.replicas=1" in overrides else 2
    summary = train("env.id=toy_envs:Mimic", "algo.learning_rate=5e-3", "algo.gamma=0.2", *overrides, workers=workers)
    assert summary["eval_mean_reward"] > 4.2
    assert len(rows_of("run/episodes.csv")) == pytest.approx(summary["steps"] / 5, abs=8)
    assert load_policy("run").act(np.float32([1.0])) is not None
    assert summary["acting"].startswith("lock-step") == ("Own" in overrides[0])


def weights_after(url, output, *overrides, workers=2):
    train(
        "env.launch=null",
        f"env.connection.url={url}",
        "steps=768",
        "eval.episodes=0",
        *overrides,
        output=output,
        workers=workers,
    )
    return load_policy(output).model.policy.parameters_to_vector().tobytes()


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_same_seed_gives_the_same_bits_whatever_the_reply_times(simulator, algo):
    prompt, slow = simulator("cartpole"), simulator("cartpole", "--latency-ms", 3)
    first = weights_after(prompt, "a", f"algo={algo}")
    assert first == weights_after(slow, "b", f"algo={algo}")
    assert first != weights_after(prompt, "c", f"algo={algo}", "seed=1", workers=0)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the independent simulator")
def test_a_simulator_that_is_not_ours_gives_the_same_weights(simulator):
    theirs = simulator("cartpole", program=[SHARED / "bin" / "simulator"])
    assert weights_after(theirs, "a") == weights_after(simulator("cartpole"), "b")


def test_a_run_folder_has_sb3s_usual_logs_and_says_where_the_time_went(tmp_path):
    summary = train("env.id=CartPole-v1", "algo.n_steps=32", "steps=1024", "eval.every=512", workers=2)
    keys = {
        "rollout/ep_rew_mean",
        "rollout/ep_len_mean",
        "time/fps",
        "train/approx_kl",
        "train/value_loss",
        "eval/mean_reward",
    }
    rows = rows_of("run/progress.csv")
    assert keys <= rows[-1].keys() and all(rows[-1].values())
    assert [(row["time/total_timesteps"], bool(row["eval/mean_reward"])) for row in rows] == [
        ("256", False), ("512", True), ("768", False), ("1024", True)
    ]  # fmt: skip
    assert keys <= set(EventAccumulator("run").Reload().Tags()["scalars"])
    assert (tmp_path / "run/rewards.png").read_bytes().startswith(b"\x89PNG")
    total = summary["seconds"].pop("total")
    assert {"waiting", "envs", "inference", "updates"} < summary["seconds"].keys()
    assert sum(summary["seconds"].values()) == pytest.approx(total, abs=0.01)


@pytest.mark.parametrize("name", options("experiment"))
def test_every_preset_starts(name):
    short = ("algo.n_steps=8",) if "ppo" in name else ()
    assert train(f"experiment={name}", "steps=8", "eval.episodes=0", *short)["steps"] >= 8
