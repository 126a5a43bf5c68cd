"""All evaluations run on envs as the config builds them, and training envs keep what callbacks have set."""

import contextlib
import json
import os
import socket

import gymnasium
import numpy as np
import pytest
from guessing import BRIEFLY, GUESS, CoinServer, Guess, NameTheCoin
from support import callback, evaluated, rows_of, train
from toys import Idle

from gymwire.envs import ConnectionFault, GymwireError
from gymwire.train.cli import run
from gymwire.workers import RayVecEnv
from gymwire.workers.worlds.calls import MAX_CALLS, CallJournal, EnvCall

pytestmark = pytest.mark.slow

FROZEN = (*BRIEFLY, "algo.learning_rate=0", "steps=512", "eval.every=256")


class Curriculum(Idle):
    """Multiplies the pay twice, with a call that must not be made once too often or too seldom."""

    def __init__(self, kills=False):
        super().__init__()
        self.kills = kills

    def _on_training_start(self):
        for _ in range(2):
            self.training_env.env_method("multiply_pay", 100)

    def _on_rollout_end(self):
        if self.kills and self.num_timesteps == 256:
            os.kill(self.training_env.unwrapped.pool.on_envs(lambda _: os.getpid(), [0])[0], 9)


class PaidCoin(NameTheCoin):
    """Pays what a curriculum says, and numbers the requests on its connection."""

    pay = 1

    async def connect(self):
        await super().connect()
        self.number = 0

    async def exchange(self, request):
        self.number += 1
        NUMBERS.append(self.number)
        frame = await super().exchange(request)
        return frame | {"reward": self.pay * frame.get("reward", 0)}


NUMBERS = []


class ReachesTheEnv(gymnasium.Wrapper):
    def multiply_pay(self, factor):
        self.unwrapped.env.pay *= factor


class Dialling(Guess):
    """A plain env that holds a connection."""

    def __init__(self, port):
        super().__init__()
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.lines = self.socket.makefile("rw")

    def reset(self, *, seed=None, options=None):
        print(json.dumps({"action_type": "env.reset", "seed": seed}), file=self.lines, flush=True)
        if not self.lines.readline():
            raise EOFError
        return super().reset(seed=seed)

    def close(self):
        self.lines.close()
        self.socket.close()


def scores():
    return [float(row["eval/mean_reward"]) for row in rows_of("run/progress.csv") if row["eval/mean_reward"]]


def assert_one_evaluation_env(summary, *more):
    """The weights never change, so neither may the score. The training's rewards stay ten thousand times as high."""
    assert 0 < summary["eval_mean_reward"] <= 20 and len(scores()) > 1
    assert set(scores()) == {summary["best_mean_reward"], evaluated("run=run", *more)["eval_mean_reward"]}
    assert {float(row["reward"]) % 10_000 for row in rows_of("run/episodes.csv")} == {0}
    assert min(float(row["reward"]) for row in rows_of("run/episodes.csv")) >= 10_000
    assert max(float(row["reward"]) for row in rows_of("run/episodes.csv")) <= 200_000


@pytest.mark.parametrize(
    "more",
    [(), ("env.replicas=1",), ("eval.borrow=true",), ("env.blocking=true",), ("env.blocking=true", "env.replicas=1")],
    ids=str,
)
def test_a_curriculum_reaches_no_evaluation(more):
    assert_one_evaluation_env(train(GUESS, *FROZEN, *more, callback(f"{__name__}.Curriculum")))


@pytest.mark.parametrize("replicas", [1, 4])
def test_nor_does_one_on_a_typed_env_whose_one_connection_is_kept(replicas):
    NUMBERS.clear()
    with CoinServer(seats=replicas) as server:
        env = (*server.overrides, f"env.id={__name__}:PaidCoin", f"env.wrappers=[{__name__}.ReachesTheEnv]")
        summary = train(*env, *FROZEN, f"env.replicas={replicas}", callback(f"{__name__}.Curriculum"))
        if replicas == 1:
            assert server.visits == 1 and list(range(1, len(NUMBERS) + 1)) == NUMBERS
        assert summary["faults"] == {}
        assert_one_evaluation_env(summary)


class PaysByClass(Guess):
    rate = 1

    def multiply_pay(self, factor):
        PaysByClass.rate *= factor

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.rate * reward, *rest


def test_nor_does_one_that_sets_a_class_attribute(monkeypatch):
    summary = train(f"env.id={__name__}:PaysByClass", *FROZEN, "env.replicas=1", callback(f"{__name__}.Curriculum"))
    monkeypatch.setattr(PaysByClass, "rate", 1)
    assert_one_evaluation_env(summary)


class Promotes(gymnasium.Wrapper):
    """Changes the env when it is built, and again by itself during training."""

    def __init__(self, env):
        super().__init__(env)
        self.unwrapped.pay *= 2

    def reset(self, **keywords):
        if self.unwrapped.lifetime > 150:
            self.unwrapped.pay = 1000
        return super().reset(**keywords)


def test_nor_does_one_that_a_plain_env_on_one_connection_runs_by_itself():
    summary = train(GUESS, *FROZEN, "env.replicas=1", "env.blocking=true", f"env.wrappers=[{__name__}.Promotes]")
    assert set(scores()) == {summary["eval_mean_reward"], evaluated("run=run")["eval_mean_reward"]}
    assert summary["eval_mean_reward"] <= 40 and max(float(row["reward"]) for row in rows_of("run/episodes.csv")) > 999


def test_nor_does_one_in_a_lock_step_run_that_lends_its_connection():
    lock_step = ("algo=toys:OwnRecurrentPPO", "algo.policy_kwargs.lstm_hidden_size=4")
    env = (GUESS, "env.blocking=true", "env.replicas=1")
    assert_one_evaluation_env(train(*env, *FROZEN, *lock_step, callback(f"{__name__}.Curriculum")))
    assert {row["length"] for row in rows_of("run/episodes.csv")} == {"20"}


@pytest.mark.parametrize("blocking", [False, True])
def test_a_plain_env_with_one_connection_keeps_it(blocking):
    with CoinServer(seats=1) as server:
        env = (f"env.id={__name__}:Dialling", f"env.kwargs.port={server.server_address[1]}", f"env.blocking={blocking}")
        assert train(*env, *FROZEN, "env.replicas=1", "env.wrappers=[guessing.Lives]")["faults"] == {}
        # The preflight builds an env that does not block.
        assert server.visits == (1 if blocking else 2) and len(set(scores())) == 1


@pytest.mark.parametrize("ignores_surplus", [False, True])
def test_a_server_that_takes_no_more_clients_is_asked_once(ignores_surplus):
    with CoinServer(seats=2, ignores_surplus=ignores_surplus) as server:
        summary = train(*server.overrides, *FROZEN, "env.replicas=2", "eval.every=128")
    assert (server.visits, summary["faults"], len(scores()), len(set(scores()))) == (4, {}, 4, 1)
    assert {row["length"] for row in rows_of("run/episodes.csv")} == {"20"}


class OldHabits(Guess):
    """Draws from NumPy's own generator, which all the envs of a process share."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset()

    def draw(self):
        self.numbers = np.random.uniform(-1, 1, 2)
        return np.float32(self.numbers)


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize("env", ["env.id=Pendulum-v1", f"env.id={__name__}:OldHabits"])
def test_a_score_has_the_same_bits_however_the_replicas_are_grouped(env):
    rewards = train(env, *BRIEFLY, "eval.episodes=11", workers=2)["eval_rewards"]
    for grouping in ("workers.count=0", "env.replicas=1", "workers.count=3"):
        assert evaluated("run=run", grouping)["eval_rewards"] == rewards


class Drops(Guess):
    def step(self, action):
        if self.lifetime == 70:
            raise ConnectionResetError
        return super().step(action)


def test_what_a_callback_has_set_survives_a_fault():
    env = (f"env.id={__name__}:Drops", "env.blocking=true", "env.replicas=2")
    summary = train(*env, *FROZEN, callback(f"{__name__}.Curriculum"))
    assert summary["faults"]["dropped"] > 2
    assert_one_evaluation_env(summary)


@pytest.mark.usefixtures("shared_ray")
def test_what_a_callback_has_set_survives_a_replaced_worker():
    summary = train(GUESS, *FROZEN, "steps=768", callback(f"{__name__}.Curriculum", kills=True), workers=2)
    assert summary["faults"] == {"worker": 1}
    assert_one_evaluation_env(summary)


class Asks(Idle):
    def _on_rollout_end(self):
        self.training_env.env_method("was_it_right")


class Answers(Drops):
    def was_it_right(self):
        return self.was_right


def test_a_question_that_a_new_env_cannot_answer_does_not_end_the_run():
    env = (f"env.id={__name__}:Answers", "env.blocking=true", "env.replicas=1")
    assert train(*env, *BRIEFLY, "eval.episodes=0", callback(f"{__name__}.Asks"))["faults"] == {
        "dropped": 3,
        "calls": 3,
    }


def test_ray_vec_env_keeps_what_was_set_through_a_fault():
    with contextlib.closing(RayVecEnv(Drops, 2, 0, blocking=True)) as env:
        env.reset()
        env.set_attr("pay", 7, [1])
        env.env_method("multiply_pay", 3)
        for _ in range(160):
            with contextlib.suppress(ConnectionFault):
                env.step(np.zeros(2, int))
            env.reset()
        assert env.get_attr("pay") == [3, 21] and max(env.get_attr("lifetime")) < 70


def test_the_journal_stays_small_under_a_callback_that_calls_at_every_step():
    journal = CallJournal()
    journal.add(EnvCall("next_level", (), {}))
    for step in range(3 * MAX_CALLS):
        journal.add(EnvCall("progress", (step,), {}, assigns=True))
        journal.add(EnvCall("action_masks", (), {}))
    assert [call.arguments for call in journal.calls] == [(), (step,)] and not journal.shortened
    for step in range(3 * MAX_CALLS):
        journal.add(EnvCall("set_progress", (step,), {}))
    assert len(journal.calls) <= MAX_CALLS and journal.calls[0].name == "next_level"
    assert journal.calls[-1].arguments == (step,) and journal.shortened == {"set_progress"}


class Centred(gymnasium.ObservationWrapper):
    total, count = 0, 0

    def observation(self, observation):
        self.total, self.count = self.total + observation, self.count + 1
        return observation - self.total / self.count


class CentredForAll(Centred):
    def observation(self, observation):
        CentredForAll.total, CentredForAll.count = self.total + observation, self.count + 1
        return observation - self.total / self.count


class CentredInBatches(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.batch = 1.0, []

    def reset(self, **keywords):
        return self.env.reset(**keywords)[0] - self.mean, {}

    def step(self, action):
        observation, *rest = self.env.step(action)
        self.batch.append(observation)
        if len(self.batch) == 256:
            self.mean, self.batch = np.mean(self.batch, 0), []
        return observation - self.mean, *rest


class Blurred(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation + np.float32(np.random.default_rng().normal(size=2))


def normalised():
    return gymnasium.wrappers.NormalizeObservation(Guess())


@pytest.mark.parametrize(
    ("override", "name"),
    [
        ("env.wrappers=[guessing.Bonus,gymnasium.wrappers.NormalizeObservation]", "NormalizeObservation"),
        (f"env.wrappers=[{__name__}.Centred,guessing.Lives]", "Centred"),
        (f"env.wrappers=[{__name__}.CentredForAll]", "CentredForAll"),
        (f"env.wrappers=[{__name__}.CentredInBatches]", "CentredInBatches"),
        (f"env.id={__name__}:normalised", "NormalizeObservation"),
    ],
)
def test_a_wrapper_that_learns_statistics_is_refused(override, name, capsys):
    with pytest.raises(GymwireError, match=f"The wrapper {name} learns.*normalize=true"):
        train(GUESS, *BRIEFLY, override)
    CentredForAll.total = CentredForAll.count = 0
    assert not os.listdir() and run("check", [GUESS, override]) == 1 and name in capsys.readouterr().out


@pytest.mark.parametrize(
    "wrapper",
    [
        f"{__name__}.Blurred",
        "gymnasium.wrappers.NormalizeReward",
        "{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:16}",
        "{_target_:gymnasium.wrappers.DelayObservation,delay:3}",
        "{_target_:gymnasium.wrappers.MaxAndSkipObservation,skip:4}",
        "{_target_:gymnasium.wrappers.StickyAction,repeat_action_probability:0.3}",
    ],
)
def test_a_wrapper_that_only_remembers_or_draws_is_not(wrapper):
    assert train(GUESS, *BRIEFLY, f"env.wrappers=[{wrapper}]")["eval_mean_length"] == 20
