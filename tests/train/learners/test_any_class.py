"""sb3-contrib's algorithms and users' subclasses run on fragments, through faults and resumes."""

import gc
import random
import shutil
import signal

import numpy as np
import pytest
import torch
from guessing import BRIEFLY, GUESS, LEARN, Guess
from ledgers import choice_of
from sabotage import check_replay_buffer, check_rollout_buffers, saboteur
from sb3_contrib import TQC, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnvWrapper
from stable_baselines3.dqn.policies import DQNPolicy
from support import ROOT, callback, evaluated, play, resumed, rows_of, summary_of, train
from threadpoolctl import threadpool_info
from toy_envs import Recall
from toys import Spy, spy

from gymwire.envs import GymwireError
from gymwire.envs.examples.ledger import wrong_rows
from gymwire.train import load_policy

pytestmark = pytest.mark.slow

LSTM = "algo.policy_kwargs={lstm_hidden_size:16,net_arch:[]}"
SMALL = "algo.policy_kwargs.net_arch=[8]"
ON_POLICY = ("algo.n_steps=32", "algo.batch_size=256")
OFF_POLICY = ("algo.train_freq=4", "algo.gradient_steps=1", "algo.batch_size=8", "algo.buffer_size=4096", SMALL)
HER = "algo.replay_buffer_class=stable_baselines3.HerReplayBuffer"


class Logged(ReplayBuffer):
    """Keeps its own copy of each step, which nobody could correct afterwards."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.log = []

    def add(self, before, after, actions, rewards, dones, infos):
        truncated = np.array([info["TimeLimit.truncated"] for info in infos])
        self.log.append([np.array(part) for part in (before, actions, rewards, after, dones & ~truncated, dones)])
        super().add(before, after, actions, rewards, dones, infos)


class Counted(RolloutBuffer):
    added = 0

    def add(self, *arguments):
        self.added += 1
        super().add(*arguments)


DIALLED = "env.wrappers=[ledgers.Dialled]"


both_paces = pytest.mark.parametrize("pace", ["even", "free"])


def on_the_ledger(simulator, pace, *overrides):
    url = simulator("ledger", "--drop", 0.02, "--garble", 0.005)
    env = ("env=ledger", "env.launch=null", f"env.connection.url={url}", "eval.episodes=0")
    summary = train(*env, "steps=2048", f"pace={pace}", *overrides, saboteur("worker", [3]), workers=1)
    assert summary["acting"] == "traced" and summary["faults"]["worker"] == 1 and summary["steps"] == 2048
    return Spy.last


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize(
    "overrides",
    [
        ("algo=trpo",),
        ("algo=maskable_ppo", "env.id=ledgers:MaskedLedger", "algo.n_epochs=1"),
        ("algo=recurrent_ppo", LSTM, "algo.n_epochs=1"),
        ("algo=ppo", f"algo.rollout_buffer_class={__name__}.Counted", "algo.n_epochs=1"),
    ],
    ids=lambda overrides: overrides[0],
)
@both_paces
def test_each_rollout_buffer_obeys_the_ledger_under_faults(simulator, overrides, pace):
    seen = on_the_ledger(simulator, pace, *ON_POLICY, *overrides)
    assert check_rollout_buffers(seen, pace) > 15
    for buffer in seen.rollouts:
        if hasattr(buffer, "action_masks"):
            np.testing.assert_array_equal(buffer.action_masks, np.arange(4) != buffer.observations[..., 1:2] % 4)
    assert getattr(seen.rollouts[-1], "added", 256) == 256


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize(
    "overrides",
    [
        ("algo=qrdqn",),
        ("algo=tqc", DIALLED),
        ("algo=crossq", DIALLED),
        ("algo=dqn", HER, "env.wrappers=[ledgers.AsGoals]"),
        ("algo=dqn", f"algo.replay_buffer_class={__name__}.Logged"),
    ],
    ids=["qrdqn", "tqc", "crossq", "her", "own add"],
)
@both_paces
def test_each_replay_buffer_obeys_the_ledger_under_faults(simulator, overrides, pace):
    buffer = on_the_ledger(simulator, pace, *OFF_POLICY, *overrides).model.replay_buffer
    if DIALLED in overrides:
        buffer.actions = choice_of(buffer.actions)
    if HER in overrides:
        buffer.observations, buffer.next_observations = (
            part["observation"] for part in (buffer.observations, buffer.next_observations)
        )
        steps, lengths = buffer.observations[:256, :, 1], buffer.ep_length[:256]
        # At a free pace, the last few episodes are split to fill the columns.
        rows = slice(256 if pace == "even" else 200)
        np.testing.assert_array_equal((lengths == steps + 1)[rows], buffer.dones[rows] == 1)
    assert check_replay_buffer(buffer, pace) > 15
    assert buffer.size() == 256 or (pace == "free" and buffer.size() > 256)
    if hasattr(buffer, "log"):
        logged = map(np.array, zip(*buffer.log, strict=True))
        assert len(buffer.log) == buffer.size()
        assert not wrong_rows(*logged, "episodes" if pace == "even" else "runs").any()


def test_a_buffer_that_takes_time_limits_for_endings_still_bootstraps_from_a_fault(simulator):
    env = ("env=ledger", "env.launch=null", f"env.connection.url={simulator('ledger', '--drop', 0.05)}")
    without = ("algo.replay_buffer_kwargs.handle_timeout_termination=false", "algo.buffer_size=400")
    train(*env, "algo=dqn", *OFF_POLICY, *without, "steps=1280", "eval.episodes=0", spy())
    buffer = Spy.last.model.replay_buffer
    is_last = buffer.observations[..., 1] == 19
    np.testing.assert_array_equal(buffer.dones * (1 - buffer.timeouts), is_last)
    assert (buffer.dones[~is_last] == 1).sum() > 5


@pytest.mark.usefixtures("shared_ray")
def test_a_recurrent_policy_learns_to_remember_and_scores_alike_everywhere():
    tuning = ("algo.n_steps=18", "algo.batch_size=144", "algo.n_epochs=4", "algo.learning_rate=1e-2", LSTM)
    summary = train("env.id=toy_envs:Recall", "algo=recurrent_ppo", *tuning, "steps=4320", workers=2)
    assert summary["eval_mean_reward"] == evaluated("run=run")["eval_mean_reward"] == 1
    policy = load_policy("run")
    for seed in range(8):
        policy.reset()
        assert play(Recall(), policy.act, seed) == 1
    assert resumed("steps=4464")["eval_mean_reward"] == 1


class Nudges(Spy):
    def _on_rollout_start(self):
        super()._on_rollout_start()
        # A new attribute, so the actors are made anew in the middle of their episodes.
        self.model.policy.lstm_actor.nudges = self.num_timesteps


def test_the_workers_recurrent_state_lasts_through_fragments_and_new_actors():
    frozen = ("algo.n_steps=2", "algo.batch_size=16", "algo.learning_rate=0", "steps=256", "eval.episodes=0")
    train(
        "env.id=toy_envs:Recall",
        "env.kwargs.delay=99",
        "algo=recurrent_ppo",
        LSTM,
        *frozen,
        callback(f"{__name__}.Nudges"),
    )
    observations = np.concatenate([buffer.observations for buffer in Spy.last.rollouts])
    stored = np.concatenate([buffer.cell_states_pi for buffer in Spy.last.rollouts])
    with torch.no_grad():
        _, (_, cell) = Spy.last.model.policy.lstm_actor(torch.tensor(observations[:-2]))
    np.testing.assert_allclose(stored[-2], cell, atol=1e-5)


def bits():
    return BitFlippingEnv(4, max_steps=40)


class First(Spy):
    def _on_training_start(self):
        self.first = self.model.policy.parameters_to_vector()
        buffer = getattr(self.model, "replay_buffer", None)
        self.held = buffer and (buffer.pos, buffer.rewards.copy(), getattr(buffer, "infos", np.empty(0)).tolist())


@pytest.mark.parametrize(
    "overrides",
    [
        ("algo=trpo", GUESS, *ON_POLICY),
        ("algo=qrdqn", GUESS, *OFF_POLICY),
        ("algo=tqc", "env.id=Pendulum-v1", *OFF_POLICY),
        ("algo=crossq", "env.id=Pendulum-v1", *OFF_POLICY),
        ("algo=dqn", f"env.id={__name__}:bits", *OFF_POLICY, HER, "algo.replay_buffer_kwargs.copy_info_dict=true"),
    ],
    ids=["trpo", "qrdqn", "tqc", "crossq", "her"],
)
def test_a_resume_has_the_weights_and_the_buffer_and_a_saved_policy_acts_as_the_learners(overrides):
    summary = train(*overrides, "steps=256", "eval.episodes=1", spy())
    before, buffer = Spy.last.model, getattr(Spy.last.model, "replay_buffer", None)
    assert evaluated("run=run")["eval_rewards"] == summary["eval_rewards"]
    seen = before.observation_space.sample()
    stock = type(before).load("run/policy/model.zip", env=None if HER not in overrides else bits())
    for model in (before, stock):
        np.testing.assert_allclose(load_policy("run").act(seen), model.predict(seen, deterministic=True)[0], atol=1e-5)
    assert resumed("steps=512", callback(f"{__name__}.First"))["steps"] == 512
    np.testing.assert_array_equal(Spy.last.first, before.policy.parameters_to_vector())
    if buffer:
        np.testing.assert_equal(Spy.last.held, (32, buffer.rewards, getattr(buffer, "infos", np.empty(0)).tolist()))


def test_her_waits_for_a_first_whole_episode():
    long = (
        "env=ledger",
        "env.wrappers=[ledgers.AsGoals]",
        "algo.learning_starts=0",
        "steps=192",
        "eval.episodes=0",
    )
    train("algo=dqn", *OFF_POLICY, HER, *long, spy())
    assert Spy.last.model._n_updates == 2


class Renamed(PPO):
    def __init__(self, *arguments, flavour="plain", **keywords):
        super().__init__(*arguments, **keywords)
        self.flavour = flavour


class OwnTrain(PPO):
    trained = 0

    def train(self):
        self.trained += 1
        super().train()


class OwnLearn(DQN):
    def learn(self, total_timesteps, callback, **keywords):
        self.extra = Spy()
        self.extra._on_training_start = lambda: None
        super().learn(total_timesteps, [*callback, self.extra], **keywords)
        OwnLearn.steps_seen = len(self.extra.steps)
        del self.extra

    def _excluded_save_params(self):
        return [*super()._excluded_save_params(), "extra"]


class OwnLoop(PPO):
    def learn(self, total_timesteps, callback, **keywords):
        total_timesteps, callback = self._setup_learn(total_timesteps, callback, **keywords)
        while self.num_timesteps < total_timesteps:
            self.env.step(np.zeros(self.n_envs, int))
            self.num_timesteps += self.n_envs


class OwnStorage(TQC):
    def _store_transition(self, buffer, action, after, reward, *rest):
        super()._store_transition(buffer, action, after, reward * 0 + 7, *rest)


class Longer(RecurrentPPO):
    pass


def test_a_subclass_that_changes_nothing_learns_the_same_bits_as_its_parent():
    train(GUESS, *BRIEFLY, output="parent")
    summary = train(GUESS, *BRIEFLY, f"algo={__name__}:Renamed", "algo.flavour=mint")
    assert (summary["acting"], summary["updates"]) == ("traced", "traced")
    ours, theirs = (load_policy(name).model for name in ("run", "parent"))
    np.testing.assert_array_equal(ours.policy.parameters_to_vector(), theirs.policy.parameters_to_vector())
    assert type(ours) is Renamed and ours.flavour == "mint"
    assert train(GUESS, *BRIEFLY, f"algo={__name__}:Longer", LSTM, output="lstm")["acting"] == "traced"


def test_a_subclasss_own_train_and_learn_run_on_fragments():
    summary = train(GUESS, *BRIEFLY, "steps=512", f"algo={__name__}:OwnTrain", spy())
    assert (summary["acting"], summary["updates"], Spy.last.model.trained) == ("traced", "the algorithm's own", 2)
    summary = train(GUESS, "steps=256", f"algo={__name__}:OwnLearn", "eval.every=128", output="learn")
    assert (summary["acting"], OwnLearn.steps_seen) == ("traced", 32)
    assert [row["time/total_timesteps"] for row in rows_of("learn/progress.csv") if row["eval/mean_reward"]] == [
        "128",
        "256",
    ]


def test_a_class_that_collects_in_its_own_way_does_so_in_lock_step():
    summary = train("env.id=Pendulum-v1", f"algo={__name__}:OwnStorage", "steps=64", "eval.episodes=0", spy())
    assert summary["acting"] == "lock-step (OwnStorage has its own _store_transition)"
    assert (Spy.last.model.replay_buffer.rewards[:8] == 7).all()
    assert train(GUESS, *BRIEFLY, f"algo={__name__}:OwnLoop", output="loop")["acting"].startswith("lock-step")


@pytest.mark.parametrize(
    ("algo", "complaint"),
    [("sb3_contrib:ARS", "ARS cannot run here"), ("stable_baselines3.common.base_class:BaseAlgorithm", "cannot run")],
)
def test_a_class_that_cannot_run_is_refused_before_anything_starts(algo, complaint, tmp_path):
    with pytest.raises(GymwireError, match=complaint):
        train(GUESS, f"algo={algo}", workers=2)
    assert not list(tmp_path.iterdir())


def test_a_job_puts_back_what_it_changes_in_the_process():
    def settings():
        pools = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return torch.get_num_threads(), pools, generators, gc.get_freeze_count(), signal.getsignal(signal.SIGINT)

    torch.set_num_threads(2)
    before = settings()
    train("env.id=toy_envs:Recall", *BRIEFLY)
    assert settings() == before


@pytest.mark.parametrize("name", ["lstm", "tqc", "her"])
def test_a_lock_step_run_of_format_1_opens_whole_and_goes_on_with_fragments(name):
    shutil.copytree(ROOT / f"tests/fixtures/run-format-1-{name}", "run")
    before = summary_of("run")
    assert before["acting"].startswith("lock-step") and before["format"] == 1
    assert evaluated("run=run")["eval_rewards"] == pytest.approx(before["eval_rewards"], abs=1e-4)
    weights = load_policy("run").model.policy.parameters_to_vector()
    assert resumed("steps=256", callback(f"{__name__}.First"))["acting"] == "traced"
    np.testing.assert_array_equal(Spy.last.first, weights)
    assert name != "tqc" or Spy.last.held[0] == 64


class Greedy(DQN):
    def _on_step(self):
        super()._on_step()
        self.exploration_rate = 0.0


class Sampling(DQNPolicy):
    def _predict(self, obs, deterministic=True):
        return (
            super()._predict(obs) if deterministic else torch.distributions.Categorical(logits=self.q_net(obs)).sample()
        )


def test_a_subclass_or_a_policy_explores_as_it_says():
    def non_greedy_share(output, *overrides):
        frozen = ("algo.learning_starts=0", "algo.learning_rate=0", "algo.exploration_fraction=1")
        train(GUESS, *frozen, *overrides, "steps=256", "eval.episodes=0", spy(), output=output)
        model, buffer = Spy.last.model, Spy.last.model.replay_buffer
        greedy, _ = model.predict(buffer.observations[:32].reshape(-1, 2), deterministic=True)
        return (greedy != buffer.actions[:32].ravel()).mean()

    assert non_greedy_share("rate", f"algo={__name__}:Greedy") == 0
    no_epsilon = ("algo=dqn", "algo.exploration_initial_eps=0", "algo.exploration_final_eps=0")
    assert non_greedy_share("policy", *no_epsilon, f"algo.policy={__name__}.Sampling") > 0.3


class Rescaled(ActorCriticPolicy):
    """Learns its values in another unit than it gives them in."""

    def forward(self, obs, deterministic=False):
        actions, values, log_probs = super().forward(obs, deterministic)
        return actions, values + 50, log_probs

    def predict_values(self, obs):
        return super().predict_values(obs) + 100


def test_values_come_from_the_methods_that_sb3_would_call():
    summary = train(GUESS, *BRIEFLY, f"algo.policy={__name__}.Rescaled", "algo.gae_lambda=0", "algo.gamma=1", spy())
    (buffer,) = Spy.last.rollouts
    assert not summary["acting"].startswith("lock-step")
    assert buffer.values == pytest.approx(50, abs=3) and buffer.returns[-1] == pytest.approx(100, abs=4)


class Hundredfold(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, *rest = self.venv.step_wait()
        return observations, 100 * rewards, *rest


class Wrapping(PPO):
    def _setup_model(self):
        self.env = Hundredfold(self.env)
        super()._setup_model()


class Rebuilding(PPO):
    def _setup_model(self):
        super()._setup_model()
        self.policy.mlp_extractor.policy_net[1] = torch.nn.Hardsigmoid()


def test_a_subclass_may_wrap_its_env_or_change_its_policy_as_it_is_built():
    summary = train(GUESS, *BRIEFLY, f"algo={__name__}:Wrapping", spy(), output="wrapped")
    assert "Hundredfold around its env" in summary["acting"] and Spy.last.rollouts[0].rewards.max() == 100
    summary = train(GUESS, *BRIEFLY, f"algo={__name__}:Rebuilding")
    assert summary["acting"] == "traced" and evaluated("run=run")["eval_rewards"] == summary["eval_rewards"]


class Backdating(Spy):
    def _on_step(self):
        if (buffer := self.model.rollout_buffer).pos:
            buffer.rewards[buffer.pos - 1] += 5
        return True


def test_a_callback_may_change_the_rewards_that_are_stored_already():
    train(GUESS, *BRIEFLY, callback(f"{__name__}.Backdating"))
    assert Spy.last.rollouts[0].rewards[:-1].min() == 5


class Mistaken(PPO):
    def train(self):
        torch.ones(2, 3) @ torch.ones(2, 3)


def test_an_error_inside_torch_is_raised_as_it_is_after_a_checkpoint():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        train(GUESS, *BRIEFLY, f"algo={__name__}:Mistaken")
    assert summary_of("run")["steps"] == 256


class Contrary(PPO):
    def __init__(self, *arguments, flips=False, **keywords):
        super().__init__(*arguments, **keywords)
        self.flips = flips

    def predict(self, *arguments, **keywords):
        actions, state = super().predict(*arguments, **keywords)
        return (1 - actions if self.flips else actions), state


@pytest.mark.usefixtures("shared_ray")
def test_an_algorithms_own_predict_is_what_is_scored():
    summary = train(GUESS, *LEARN, "eval.episodes=4", f"algo={__name__}:Contrary", "algo.flips=true", spy(), workers=1)
    assert summary["acting"] == "traced" and summary["eval_mean_reward"] < 8
    for seed, score in enumerate(summary["eval_rewards"], 1_000_000):
        assert play(Guess(), lambda seen: Spy.last.model.predict(seen, deterministic=True)[0], seed) == score
        assert play(Guess(), load_policy("run").act, seed) == score
