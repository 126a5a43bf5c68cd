"""Runs in worlds that do not wait."""

import json
import os
import signal
import time

import numpy as np
import pytest
from peers import Add, OverTcp, count, tcp_server
from support import ROOT, Command, evaluated, resumed, rows_of, train
from toys import Spy, spy

from gymwire.envs import GymwireError
from gymwire.envs.examples.ledger import STEPS, Entry, Ledger
from gymwire.train.cli import run

pytestmark = pytest.mark.slow


class PaidEntry(Entry):
    paid: float


class PaidLedger(Ledger):
    REGISTER_OBSERVES = [PaidEntry]


def timed(url, period_s):
    return f"env.id={__name__}:PaidLedger", f"env.connection.url={url}", f"env.period_s={period_s}"


@pytest.mark.parametrize("tick_ms", [3, 25])
def test_no_reward_is_lost_and_no_row_is_wrong_under_faults(simulator, tick_ms):
    env = timed(simulator("ledger", "--tick-ms", tick_ms, "--drop", 0.004, "--garble", 0.002), 0.01)
    dqn = "algo=dqn", "algo.n_steps=2", "algo.train_freq=8", "algo.learning_starts=200", "algo.buffer_size=50000"
    summary = train(*env, "env.replicas=8", *dqn, "steps=1200", "eval.episodes=4", spy())
    buffer = Spy.last.model.replay_buffer
    before, after, rewards, dones, timeouts = (
        getattr(buffer, name)[: buffer.size()]
        for name in ("observations", "next_observations", "rewards", "dones", "timeouts")
    )
    assert summary["faults"] and (before[..., 0] == after[..., 0]).all() and (before[..., 1] < after[..., 1]).all()
    np.testing.assert_allclose(rewards, after[..., 3] - before[..., 3], atol=1e-4)
    is_last = after[..., 1] == STEPS
    np.testing.assert_array_equal((dones == 1) & (timeouts == 0), is_last & (after[..., 0] % 2 == 0))
    assert dones[is_last].all() and (after[:-1] == before[1:]).all(-1)[dones[:-1] == 0].all()
    # Every whole episode pays 1.9 for its steps, and a whole number for its choices.
    scores = [float(row["reward"]) for row in rows_of("run/episodes.csv")] + summary["eval_rewards"]
    np.testing.assert_allclose(np.mod(scores, 1), 0.9, atol=1e-4)


def test_steps_that_nobody_has_room_for_leave_a_gap_and_the_scores_stay_whole(simulator):
    env = timed(simulator("ledger", "--tick-ms", 5), 0.005)
    summary = train(*env, "algo.n_steps=8", "algo.batch_size=8", "steps=80", "eval.episodes=1", spy(pause_s=0.13))
    assert summary["real_time"]["periods"] > 160 and Spy.last.model.n_envs == 1
    for number, buffer in enumerate(Spy.last.rollouts):
        for row, step in enumerate(Spy.last.steps[8 * number : 8 * number + 7]):
            follows = (step["new_obs"] == buffer.observations[row + 1]).all()
            assert follows or buffer.episode_starts[row + 1]
    scores = [float(row["reward"]) for row in rows_of("run/episodes.csv")]
    assert len(scores) > 4
    np.testing.assert_allclose(np.mod(scores, 1), 0.9, atol=1e-4)


class Careful(OverTcp):
    def safe_action(self):
        return Add(amount=2)

    def legal_actions(self, observe):
        return [Add(amount=0), Add(amount=1)]


class Machine:
    """A world that answers each request with a frame, notes them all, and marks a new episode every 15 actions."""

    def __init__(self):
        self.requests, self.is_broken = [], False

    def talk(self, requests, send):
        age = 0
        for request in map(json.loads, requests):
            self.requests.append(request.get("amount"))
            age = 0 if "seed" in request or age == 15 else age + 1
            send(json.dumps({"observe_type": "other"} if self.is_broken else count(age, reward=1, first=not age)))


class Watcher(Spy):
    """Each update lasts until the machine has had 25 more requests."""

    def _on_rollout_end(self):
        goal, deadline = len(Watcher.machine.requests) + 25, time.monotonic() + 30
        while len(Watcher.machine.requests) < goal:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def machine_env(port):
    return f"env.id={__name__}:Careful", f"env.connection.port={port}", "env.period_s=0.01", "algo.n_steps=16"


def test_actions_go_on_through_updates_and_evaluations_and_the_safe_one_is_the_last(capsys):
    Watcher.machine = machine = Machine()
    with tcp_server(machine.talk) as port:
        often = (
            "eval.every=32",
            "eval.episodes=2",
            "checkpoint.every_s=0",
            f"callbacks=[{{_target_:{__name__}.Watcher}}]",
        )
        summary = train(*machine_env(port), "algo.batch_size=16", "steps=96", *often)
        assert machine.requests.count(2) == 1 and machine.requests[-1] == 2
        assert summary["eval_rewards"] == [15, 15] and not summary["faults"]
        assert {row["reward"] for row in rows_of("run/episodes.csv")} == {"15.0"}
        assert "periods passed without an action" in capsys.readouterr().out
        assert float(rows_of("run/progress.csv")[1]["real_time/frame_age_mean_ms"]) > 0

        assert resumed("steps=112")["real_time"]["periods"] > 96
        assert evaluated("run=run")["eval_rewards"] == [15, 15]
        assert run("check", list(machine_env(port))) == 0
        assert machine.requests.count(2) == 5 and machine.requests[-1] == 2


@pytest.mark.parametrize("cause", ["Ctrl-C", "a bad frame"])
def test_the_safe_action_is_sent_from_a_worker_when_the_run_is_stopped(cause):
    machine = Machine()
    with (
        tcp_server(machine.talk) as port,
        Command("run", *machine_env(port), "algo.batch_size=16", PYTHONPATH=f"{ROOT}/tests:{ROOT}/tests/train") as job,
    ):
        job.wait_for("steps/s")
        if cause == "Ctrl-C":
            os.killpg(job.process.pid, signal.SIGINT)
        else:
            machine.is_broken = True
        assert job.wait() and "Checkpoint at" in job.output, job.output
    assert machine.requests[-1] == 2


def test_an_even_pace_is_refused_before_connecting():
    with pytest.raises(GymwireError, match=r"a real-time world cannot\. Use pace=free"):
        train(*timed("ws://127.0.0.1:1", 1), "pace=even")
