"""With `pace=free`, the buffers hold real steps and true probabilities, and no replica holds the others up."""

import itertools
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from paced import UNEVEN, Delayed, Sign
from sabotage import check_replay_buffer
from stable_baselines3 import PPO
from stable_baselines3.common.envs import BitFlippingEnv
from support import callback, evaluated, resumed, rows_of, train
from toys import Spy, spy

from gymwire.envs import GymwireError
from gymwire.train import load_policy

pytestmark = pytest.mark.slow

FREE = ("pace=free", "eval.episodes=0")
QUICK_PPO = ("algo.n_steps=16", "algo.batch_size=128", "algo.n_epochs=2", "algo.learning_rate=1e-2")


def by_column(steps, name):
    """What the callbacks saw of a rollout, in the order of the buffer's columns."""
    return np.array([step[name] for step in steps], object if name == "infos" else None).swapaxes(0, 1)


@torch.no_grad()
def assessed(policy, weights, buffer):
    policy.load_state_dict(weights)
    observations, actions = (torch.tensor(part).flatten(0, 1) for part in (buffer.observations, buffer.actions))
    masks = {"action_masks": buffer.action_masks.reshape(len(actions), -1)} if hasattr(buffer, "action_masks") else {}
    values, log_probs, _ = policy.evaluate_actions(
        observations, actions.float().squeeze(1 if actions.shape[1] == 1 else ()), **masks
    )
    return (part.numpy().reshape(buffer.values.shape) for part in (values, log_probs))


@pytest.mark.parametrize(
    "overrides",
    [
        ("env.id=toy_envs:Dice", "env.kwargs.played=box", "algo.use_sde=true"),
        ("env.id=toy_envs:Dice", "env.kwargs.played=binary", "env.blocking=true"),
        ("env.id=toy_envs:Gated", "env.kwargs.played=multi", "algo=maskable_ppo", "env.blocking=true"),
    ],
    ids=["in turn", "overlapped", "masked"],
)
def test_ppos_ratios_and_advantages_are_those_of_a_plain_reference(overrides):
    summary = train(*overrides, *FREE, *QUICK_PPO, "algo.gamma=0.9", "steps=1024", spy(pause_s=0.02))
    seen, policy, lags = Spy.last, Spy.last.model.policy, Counter()
    assert summary["acting"] == "traced"
    unclear = 0
    for number, buffer in enumerate(seen.rollouts):
        *earlier, current = ([*assessed(policy, weights, buffer)] for weights in seen.weights[: number + 1])
        # Each step's probability is that under the weights of one earlier moment. PPO's ratio divides by it.
        errors = np.abs([log_probs - buffer.log_probs for _, log_probs in (current, *earlier[::-1])])
        assert errors.min(0).max() < 1e-4
        lags.update((errors < 1e-4).argmax(0).flat)
        # Such as that of a forced move, which is the same under all weights.
        unclear += ((errors < 1e-4).sum(0) > 1).sum()
        np.testing.assert_allclose(buffer.values, current[0], atol=1e-5)

        steps = seen.steps[16 * number : 16 * number + 16]
        infos, rewards, dones, after = (by_column(steps, name) for name in ("infos", "rewards", "dones", "new_obs"))
        with torch.no_grad():
            next_values = policy.predict_values(torch.tensor(after).flatten(0, 1)).numpy().reshape(8, 16)
        expected = np.zeros((8, 17))
        for column in range(8):
            for step in reversed(range(16)):
                info, is_done = infos[column, step], dones[column, step]
                goes_on = step < 15 and not is_done and infos[column, step + 1]["replica"] == info["replica"]
                future = 0 if is_done and not info["TimeLimit.truncated"] else 0.9 * next_values[column, step]
                error = rewards[column, step] + future - buffer.values[step, column]
                expected[column, step] = error + goes_on * 0.9 * 0.95 * expected[column, step + 1]
                if goes_on:
                    np.testing.assert_array_equal(after[column, step], buffer.observations[step + 1, column])
        np.testing.assert_allclose(buffer.returns - buffer.values, expected[:, :16].T, atol=1e-4)
        weights = buffer.advantages / expected[:, :16].T
        assert np.median(weights) == pytest.approx(1, abs=0.3) and weights.min() > 0

    logged = sum(128 * float(row["rollout/lag_mean"] or 0) for row in rows_of("run/progress.csv"))
    assert lags[1] > 100 and lags.total() - lags[0] - lags[1] <= 8
    # A check of the actors loads the new weights a moment before they are announced.
    assert 0 <= logged - sum(lags.elements()) <= unclear + 16


def test_a_recurrent_update_goes_on_from_each_replicas_own_state():
    lstm = "algo.policy_kwargs={lstm_hidden_size:8,net_arch:[],ortho_init:false}"
    still = "algo.learning_rate=0", "algo.n_steps=4", "algo.batch_size=32", "algo.n_epochs=1"
    for traced in (True, False):
        train(
            *UNEVEN, *FREE, "algo=recurrent_ppo", lstm, *still, "steps=640", f"traced={traced}", output=f"run{traced}"
        )
        # With weights that stay, the learner finds the workers' probabilities only if it has their states.
        divergences = [float(row["train/approx_kl"] or 0) for row in rows_of(f"run{traced}/progress.csv")]
        assert len(divergences) == 20 and max(map(abs, divergences)) < 2e-7


class Counting(Spy):
    def _on_rollout_end(self):
        pass

    def replicas(self):
        return Counter(info["replica"] for step in self.steps for info in step["infos"])


COUNTING = callback(f"{__name__}.Counting")


@pytest.mark.parametrize("shows", [True, False])
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_policy_learns_what_only_the_slow_replicas_show_and_they_count_as_much(algo, shows):
    tuning = (
        QUICK_PPO if algo == "ppo" else ("algo.learning_rate=lin_1e-2", "algo.gradient_steps=2", "algo.batch_size=128")
    )
    # Huber's loss would make little of a rare large reward.
    scale = "env.wrappers=[{_target_:gymnasium.wrappers.TransformReward,func:{_object_:test_free_pace.tenth}}]"
    overrides = (f"env.connection.shows={shows}", f"algo={algo}", *tuning, "algo.gamma=0", "steps=6144", scale)
    train(*UNEVEN, *FREE, *overrides, *["algo.exploration_final_eps=1"] * (algo == "dqn"), COUNTING)
    counts, policy = Counting.last.replicas(), load_policy("run", trusted=True)
    assert counts[3] < counts[0]
    assert [policy.act(Sign(shown=shown)).button for shown in ((0, 1) if shows else (0,))] == [0, 1][not shows :]


def tenth(reward):
    return reward / 10


def test_a_hung_replica_holds_up_neither_steps_nor_checkpoints_nor_the_end():
    often = "checkpoint.every_s=0", "env.timeout_s=250", "env.connection.hangs=0"
    summary = train(*UNEVEN, *FREE, *QUICK_PPO, *often, "steps=2048", COUNTING)
    assert summary["steps"] == 2048 and not summary["faults"]
    assert Counting.last.replicas()[0] < 30


def test_a_hung_replica_that_is_to_be_lent_does_not_keep_the_others_from_training():
    hanging = "env.connection.hangs=0", "env.timeout_s=20", "eval.every=512", "eval.episodes=8", "eval.borrow=true"
    summary = train(*UNEVEN, *FREE, *QUICK_PPO, *hanging, "steps=1536")
    assert [int(row["step"]) for row in rows_of("run/faults.csv")] == [1536] and summary["eval_episodes"] == 8


def test_a_replica_that_stays_dead_costs_its_share_and_the_others_play_its_seeds(monkeypatch):
    monkeypatch.setattr(Delayed, "dead", set())
    dying = "env.connection.die=[1]", "env.patience_s=0.2", "eval.every=1024", "eval.episodes=8"
    summary = train(*UNEVEN, *FREE, *QUICK_PPO, *dying, "steps=3072")
    assert summary["steps"] == 3072 and list(summary["faults_by_replica"]) == ["replica 1"]
    assert summary["eval_episodes"] == 8 and not summary["eval_unfinished_seeds"]


def test_the_run_ends_when_all_replicas_stay_dead(monkeypatch):
    monkeypatch.setattr(Delayed, "dead", set())
    with pytest.raises(GymwireError, match=r"Replica 0: No step for.*env.patience_s.*machine is gone"):
        train(*UNEVEN, *FREE, *QUICK_PPO, "env.replicas=2", "env.connection.die=[0,1]", "env.patience_s=0.2")


def test_replicas_that_are_lent_again_and_again_still_finish_training_episodes():
    evaluation = "eval.every=256", "eval.episodes=4", "eval.borrow=true", "env.connection.delay_s=0.005"
    train(*UNEVEN, *FREE, *QUICK_PPO, *evaluation, "steps=3072")
    rows = rows_of("run/progress.csv")
    scores = [(int(row["eval/timesteps"]), int(row["time/total_timesteps"])) for row in rows if row["eval/timesteps"]]
    assert len(scores) > 2 and all(began >= ended + 256 for (_, ended), (began, _) in itertools.pairwise(scores[:-1]))
    assert {int(row["replica"]) for row in rows_of("run/episodes.csv") if int(row["step"]) > 1024} >= {0, 1, 2}


def test_the_last_row_has_the_training_figures_beside_a_late_score():
    train(*UNEVEN, "pace=free", "algo=dqn", "eval.every=992", "eval.episodes=8", "algo.train_freq=1", "steps=1000")
    last = [row for row in rows_of("run/progress.csv") if row["time/total_timesteps"] == "1000"]
    assert any(row["eval/timesteps"] == "992" for row in last) and any(row["rollout/ep_rew_mean"] for row in last)


def test_a_replay_buffer_holds_about_as_many_steps_of_each_replica_when_most_are_slow():
    slow = "env.connection.most_are_slow=true", "env.connection.delay_s=0.004"
    train(*UNEVEN, *FREE, *slow, "algo=dqn", "algo.gradient_steps=0", "steps=2048", COUNTING)
    buffer, counts = Counting.last.model.replay_buffer, Counting.last.replicas()
    stored_fast = (buffer.observations[: buffer.size()] == 0).sum()
    assert counts[0] / 2048 > 0.2 and 0.1 < stored_fast / (8 * buffer.size()) < 0.17


def test_action_noise_leaves_the_learners_generator_in_place(monkeypatch):
    monkeypatch.delattr(np.random, "set_bit_generator")
    noise = "algo.action_noise={_target_:stable_baselines3.common.noise.NormalActionNoise,sigma:0.2}"
    still = "algo=td3", "algo.learning_starts=0", "algo.gradient_steps=0", "algo.policy_kwargs.net_arch=[8]"
    train(
        "env.id=toy_envs:Dice", "env.kwargs.played=box", "env.blocking=true", *FREE, *still, noise, "steps=800", spy()
    )
    buffer = Spy.last.model.replay_buffer
    seen, taken = (torch.tensor(part[: buffer.size()]).flatten(0, 1) for part in (buffer.observations, buffer.actions))
    assert (taken - Spy.last.model.actor(seen)).std().item() == pytest.approx(0.2, rel=0.15)


@pytest.mark.parametrize("borrow", [False, True])
def test_training_goes_on_through_an_evaluation_and_the_best_policy_is_the_one_that_was_scored(simulator, borrow):
    url = simulator("cartpole", "--latency-ms", 3)
    env = ("env.launch=null", f"env.connection.url={url}", "env.max_episode_steps=60", "algo.n_epochs=2")
    evaluation = ("eval.every=1024", "eval.episodes=3", f"eval.borrow={borrow}", "pace=free")
    summary = train(*env, *evaluation, "algo.n_steps=8", "algo.batch_size=64", "steps=4096", spy())
    rows = [row for row in rows_of("run/progress.csv") if row["eval/mean_reward"]]
    assert len(rows) > 1 and int(rows[0]["eval/timesteps"]) == 1024 < int(rows[0]["time/total_timesteps"])

    best = max(reversed(rows), key=lambda row: float(row["eval/mean_reward"]))
    assert summary["best_mean_reward"] >= float(best["eval/mean_reward"])
    assert evaluated("run=run/best", "workers.count=0")["eval_mean_reward"] == summary["best_mean_reward"]
    stored = PPO.load("run/best/model.zip")
    weights = [*Spy.last.weights, Spy.last.model.policy.state_dict()][stored.num_timesteps // 64]
    torch.testing.assert_close(stored.policy.state_dict(), weights)


@pytest.mark.parametrize(
    ("overrides", "updates"),
    [(["algo=dqn"], 160), (["algo=sac", "env.kwargs.played=box", "algo.policy_kwargs.net_arch=[8]"], 640)],
)
def test_an_off_policy_run_makes_as_many_updates_per_transition_as_at_an_even_pace(overrides, updates):
    for pace in ("even", "free"):
        short = ("algo.learning_starts=0", "algo.batch_size=8", "steps=640", "normalize=true", f"pace={pace}")
        train("env.id=toy_envs:Dice", "env.blocking=true", *FREE, *overrides, *short, spy(), output=pace)
        assert Spy.last.model._n_updates == updates and len(Spy.last.steps) == 80
        assert Spy.last.model.replay_buffer.size() >= 80


class Tuning(Spy):
    def _on_rollout_start(self):
        self.training_env.set_attr("colour", self.num_timesteps)
        assert self.training_env.get_attr("colour") == [self.num_timesteps] * 8
        # The workers' actors are made anew.
        self.model.policy.note = self.num_timesteps // 256


def test_callbacks_reach_the_envs_and_the_policy_and_see_each_episode_once():
    train(*UNEVEN, *FREE, *QUICK_PPO, "steps=1024", callback(f"{__name__}.Tuning", stop_at=1000))
    steps = Spy.last.steps
    ended = [info for step in steps for info, done in zip(step["infos"], step["dones"], strict=True) if done]
    assert len(steps) == 125 and all(info["episode"]["l"] == 10 for info in ended)
    assert [info["replica"] for info in ended] == [int(row["replica"]) for row in rows_of("run/episodes.csv")]


def test_a_run_may_be_resumed_at_the_other_pace():
    train("env.id=toy_envs:Dice", "algo=dqn", "algo.n_steps=3", "steps=320", "eval.episodes=1")
    for steps, pace in ((640, "free"), (960, "even")):
        assert resumed(f"steps={steps}", f"pace={pace}", spy())["steps"] == steps
        assert Spy.last.model.replay_buffer.size() >= steps // 8


def test_a_bug_in_an_env_ends_the_run_with_a_checkpoint(tmp_path):
    with pytest.raises(GymwireError, match=r"Replica \d failed with KeyError"):
        train("env.id=toy_envs:Breaks", "env.kwargs={how:raise,at:100}", "env.blocking=true", *FREE, *QUICK_PPO)
    assert len(list(tmp_path.glob("run/checkpoints/*.zip"))) == 2


def test_a_run_in_lock_step_is_refused():
    memory = ("algo.optimize_memory_usage=true", "algo.replay_buffer_kwargs.handle_timeout_termination=false")
    with pytest.raises(GymwireError, match=r"needs pace=even.*optimize_memory_usage"):
        train("env.id=toy_envs:Dice", "algo=dqn", *memory, *FREE)


def test_a_run_that_waits_for_stragglers_names_one_and_says_what_to_expect(capsys):
    train(*UNEVEN, *QUICK_PPO, "env.connection.delay_s=0.03", "steps=512", "eval.episodes=0")
    lines = [line for line in capsys.readouterr().out.splitlines() if "pace=free" in line]
    assert len(lines) == 1 and ("Replica 3 makes" in lines[0] or "Replica 7 makes" in lines[0])


def test_an_evaluation_that_is_due_at_once_after_a_resume_has_the_connections_to_itself(simulator):
    ledger = ("env=ledger", "env.launch=null", f"env.connection.url={simulator('ledger', '--latency-ms', 2)}")
    train(*ledger, *FREE, "algo=dqn", "algo.gradient_steps=0", "steps=320")
    summary = resumed("steps=960", "eval.every=320", "eval.episodes=8", "eval.borrow=true", spy())
    assert summary["eval_mean_length"] == 20 and not summary["faults"]
    check_replay_buffer(Spy.last.model.replay_buffer, "free")
    scored_at = [int(row["eval/timesteps"]) for row in rows_of("run/progress.csv") if row["eval/timesteps"]]
    assert scored_at[0] == 320 and scored_at[-1] == 960


class Stepping(Spy):
    def _on_rollout_end(self):
        if self.num_timesteps % 128 == 0:
            self.training_env.reset() if self.num_timesteps % 256 else self.training_env.step(np.zeros(8, int))


def test_a_callback_that_resets_or_steps_the_envs_makes_no_wrong_row(simulator):
    ledger = ("env=ledger", "env.launch=null", f"env.connection.url={simulator('ledger', '--latency-ms', 1)}")
    train(*ledger, *FREE, "algo=dqn", "algo.n_steps=3", "steps=1024", callback(f"{__name__}.Stepping"))
    assert check_replay_buffer(Spy.last.model.replay_buffer, "free") > 20


class Stalls(BitFlippingEnv):
    def __init__(self, index):
        super().__init__(3)
        self.index, self.steps = index, 0

    def step(self, action):
        self.steps += 1
        time.sleep(600 if self.index == 0 and self.steps == 50 else 0.001)
        return super().step(action)


def test_her_gets_its_rewards_while_the_first_replica_hangs():
    her = "algo=dqn", "algo.replay_buffer_class=stable_baselines3.HerReplayBuffer", "algo.gradient_steps=1"
    env = f"env.id={__name__}:Stalls", "env.kwargs.index=%index%", "env.blocking=true", "env.timeout_s=250"
    assert not train(*env, *her, *FREE, "env.replicas=4", "steps=480", spy())["faults"]
    assert Spy.last.model._n_updates > 10


class Watching(Spy):
    """Stops once a checkpoint has appeared that was begun after the start."""

    def _on_rollout_end(self):
        self.newest = int(max(Path("run/checkpoints").glob("[0-9]*")).stem)
        self.stop_at = 0 if self.newest else None
        self.seen_at = self.num_timesteps


def test_training_goes_on_while_a_checkpoint_waits_for_silence(simulator):
    ledger = (
        "env=ledger",
        "env.launch=null",
        f"env.connection.url={simulator('ledger', '--latency-ms', 5, '--slow-every', 8)}",
    )
    train(*ledger, *FREE, "algo=dqn", "algo.gradient_steps=0", "checkpoint.every_s=0", callback(f"{__name__}.Watching"))
    assert Spy.last.seen_at > Spy.last.newest + 32 and not list(Path("run").glob("**/.*.partial"))
