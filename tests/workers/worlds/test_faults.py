"""Faults cost a replica its episode and never put a wrong row in a buffer."""

import os
import socket

import numpy as np
import pytest
from sabotage import check_replay_buffer, check_rollout_buffers, saboteur
from support import SHARED, rows_of, summary_of, train
from toy_envs import Dice
from toys import Spy, spy

from gymwire.envs import GymwireError
from gymwire.envs.examples.ledger import wrong_rows
from gymwire.train import load_policy
from gymwire.workers.worker import Worker

pytestmark = pytest.mark.slow

LEDGER = ("env=ledger", "env.launch=null", "eval.episodes=0")
FAULTY = ("--drop", 0.01, "--garble", 0.005, "--stall", 0.001, "--stall-s", 1.5)
on_ray = pytest.mark.usefixtures("shared_ray")


class ChokesOnSeeds(Dice):
    def step(self, action):
        if self.seeds[-1] < 2 and self.age == 1:
            raise ConnectionResetError
        return *super().step(action)[:2], False, self.age == 6, {}


def check_episodes(seen):
    assert {row["length"] for row in rows_of("run/episodes.csv")} == {"20"}
    assert {entry["l"] for entry in seen.model.ep_info_buffer} == {20}


def test_the_ledger_check_sees_each_kind_of_wrong_row():
    before = np.float32([[[4, 3, 0]], [[4, 4, 2]]])
    good = {"before": before, "choices": np.array([[2], [1]]), "rewards": np.array([[2.03], [1.04]])}
    good |= {
        "after": np.float32([[[4, 4, 2]], [[4, 5, 1]]]),
        "terminated": np.zeros((2, 1), bool),
        "ended": np.zeros((2, 1), bool),
    }
    assert not wrong_rows(**good).any()
    for name, bad in {
        "after": before,
        "rewards": good["rewards"] * 0,
        "terminated": ~good["ended"],
        "ended": ~good["ended"],
    }.items():
        assert wrong_rows(**good | {name: bad})[0].all()


@on_ray
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize(("program", "pace"), [("ours", "even"), ("independent", "even"), ("ours", "free")])
def test_every_row_obeys_the_ledger_under_drops_stalls_garbled_frames_and_killed_workers(
    simulator, algo, program, pace, capsys
):
    if program == "independent" and not SHARED.exists():
        pytest.skip("needs the independent simulator")
    url = simulator("ledger", *FAULTY, **({} if program == "ours" else {"program": [SHARED / "bin" / "simulator"]}))
    tuning = (
        ("algo.n_steps=32", "algo.n_epochs=1")
        if algo == "ppo"
        else ("algo.train_freq=8", "algo.gradient_steps=2", "algo.n_steps=3")
    )
    summary = train(
        *LEDGER,
        f"env.connection.url={url}",
        "env.timeout_s=0.7",
        "env.replicas=24",
        "steps=12288",
        f"algo={algo}",
        f"pace={pace}",
        *tuning,
        saboteur("worker", [3, 9]),
        workers=2,
    )
    seen = Spy.last
    cuts = check_rollout_buffers(seen, pace) if algo == "ppo" else check_replay_buffer(seen.model.replay_buffer, pace)
    assert cuts > 80
    check_episodes(seen)
    assert summary["steps"] == 12288
    assert summary["faults"]["worker"] == 2 and {"dropped", "garbled", "timeout"} <= summary["faults"].keys()
    assert (
        sum(summary["faults"].values()) == sum(summary["faults_by_replica"].values()) == len(rows_of("run/faults.csv"))
    )
    assert capsys.readouterr().err.count("Fault (") < 10


def test_a_step_is_truncated_even_if_the_replay_buffer_already_holds_it(simulator):
    overrides = ("algo=dqn", "algo.train_freq=1", "algo.learning_starts=0", "algo.gradient_steps=0", "steps=1600")
    train(*LEDGER, f"env.connection.url={simulator('ledger', '--drop', 0.05)}", *overrides, spy())
    assert check_replay_buffer(Spy.last.model.replay_buffer) > 30


@on_ray
@pytest.mark.parametrize("how", ["hang", "frozen"])
def test_a_worker_that_is_blocked_is_replaced_with_new_seeds(how, tmp_path):
    breaks = ("env.id=toy_envs:Breaks", f"env.kwargs={{how:{how},at:20,once:{tmp_path}/happened}}", "env.replicas=1")
    callbacks = spy() if how == "hang" else saboteur("worker", [2], "SIGSTOP")
    summary = train(
        *breaks,
        "env.timeout_s=0.5",
        "algo.n_steps=16",
        "algo.batch_size=16",
        "steps=64",
        "eval.episodes=0",
        callbacks,
        workers=1,
    )
    assert (summary["steps"], summary["faults"]) == (64, {"worker": 1})
    first, second, *_ = Spy.last.rollouts
    assert second.episode_starts[0, 0] and not np.array_equal(first.observations[0], second.observations[0])


@on_ray
def test_a_worker_that_always_dies_ends_the_run():
    with pytest.raises(GymwireError, match="Worker 0 was lost 5 times in a row"):
        train("env.id=toy_envs:Breaks", "env.kwargs.how=die", "env.replicas=1", workers=1)
    assert summary_of("run")["faults"] == {"worker": 5}


@pytest.mark.parametrize(("how", "kind"), [("drop", "dropped"), ("hang", "timeout")])
def test_a_blocking_env_is_rebuilt_after_a_fault(how, kind, tmp_path):
    breaks = (
        "env.id=toy_envs:Breaks",
        f"env.kwargs={{how:{how},once:{tmp_path}/happened}}",
        "env.replicas=1",
        "env.blocking=true",
    )
    summary = train(*breaks, "env.timeout_s=0.5", "algo.n_steps=64", "steps=64", "eval.episodes=0")
    assert (summary["steps"], summary["faults"]) == (64, {kind: 1})


def test_a_replica_without_progress_ends_the_run_with_a_checkpoint_and_the_cause(simulator):
    with pytest.raises(GymwireError, match=r"Replica \d: No step for \d+ s \(env.patience_s\).*ws://127.0.0.1"):
        url = simulator("ledger")
        stop = "callbacks=[{_target_:sabotage.Saboteur,victim:simulator,at:[3]}]"
        train(*LEDGER, f"env.connection.url={url}", "env.patience_s=1", "algo.n_steps=8", stop)
    assert load_policy("run", 128).model.n_steps == 8


def test_a_wrong_url_fails_at_start_up_and_leaves_no_folder(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"ws://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(GymwireError, match=url):
            train(*LEDGER, f"env.connection.url={url}")
    assert not (tmp_path / "run").exists()


def test_a_lock_step_algorithm_checkpoints_and_stops_at_a_fault(simulator):
    url = simulator("ledger", "--drop", 0.005)
    with pytest.raises(GymwireError, match="lock-step run cannot leave out a step"):
        train(*LEDGER, f"env.connection.url={url}", "algo=toys:OwnDQN", "algo.gradient_steps=0", spy())
    assert check_replay_buffer(Spy.last.model.replay_buffer) == 0
    assert load_policy("run", Spy.last.model.num_timesteps).model.gamma == 0.99


def test_a_cut_evaluation_episode_is_played_again_and_hopeless_seeds_are_reported(simulator, capsys):
    overrides = ("env=ledger", "env.launch=null", "algo.n_steps=8", "steps=64")
    summary = train(*overrides, f"env.connection.url={simulator('ledger', '--drop', 0.02)}", "eval.episodes=30")
    assert (summary["eval_episodes"], summary["eval_mean_length"]) == (30, 20)
    never = ("env.id=test_faults:ChokesOnSeeds", "env.blocking=true", "eval.episodes=3", "eval.seed=0")
    summary = train(*never, "algo.n_steps=8", "steps=64", output="never")
    assert summary["eval_unfinished_seeds"] == [0, 1] and summary["eval_episodes"] == 1
    assert "seeds [0, 1]" in capsys.readouterr().out


@on_ray
def test_connections_survive_a_pause_longer_than_the_servers_ping_timeout(simulator, tmp_path):
    (tmp_path / "pinging.py").write_text(
        "import asyncio, json, time\n"
        "from websockets.asyncio.server import serve\n"
        "from gymwire.envs.examples.simulator import LedgerWorld\n"
        "async def talk(socket):\n"
        "    world = LedgerWorld()\n"
        "    async for text in socket:\n"
        "        await socket.send(json.dumps(world.answer(json.loads(text))))\n"
        "async def main():\n"
        "    async with serve(talk, '127.0.0.1', 0, ping_interval=0.1, ping_timeout=1) as server:\n"
        "        print('ready', server.sockets[0].getsockname()[1], flush=True)\n"
        "        await asyncio.sleep(200)\n"
        "asyncio.run(main())\n"
    )
    url = simulator(program=[tmp_path / "pinging.py"])
    summary = train(*LEDGER, f"env.connection.url={url}", "algo.n_steps=8", "steps=128", spy(pause_s=1.5), workers=1)
    assert summary["faults"] == {}


class Meddler(Spy):
    """Kills the only worker after the second rollout, and sets an attribute before each, as a curriculum does."""

    def _on_rollout_start(self):
        super()._on_rollout_start()
        self.training_env.set_attr("level", len(self.weights))

    def _on_rollout_end(self):
        if len(self.weights) == 2:
            os.kill(
                self.training_env.unwrapped.pool.call(Worker.apply, lambda _: os.getpid(), own={0: ([0],)})[0][0], 9
            )


@on_ray
def test_a_worker_that_is_lost_between_steps_is_replaced_and_only_a_lock_step_run_stops(simulator, capsys):
    overrides = (
        *LEDGER,
        f"env.connection.url={simulator('ledger')}",
        "steps=128",
        "callbacks=[{_target_:test_faults.Meddler}]",
    )
    assert train(*overrides, "algo=dqn", workers=1)["faults"] == {"worker": 1}
    assert check_replay_buffer(Spy.last.model.replay_buffer) == 8
    assert "Worker 0 is now on" in capsys.readouterr().err
    with pytest.raises(GymwireError, match="A worker was replaced since the last step"):
        train(*overrides, "algo=toys:OwnDQN", workers=1, output="lock-step")
    assert Spy.last.model.replay_buffer.size() == 8
    check_replay_buffer(Spy.last.model.replay_buffer)


@on_ray
def test_a_fault_in_a_slow_fragment_is_counted(tmp_path):
    breaks = (
        "env.id=toy_envs:Breaks",
        f"env.kwargs={{how:hang,once:{tmp_path}/happened}}",
        "env.replicas=1",
        "env.blocking=true",
    )
    summary = train(*breaks, "env.timeout_s=0.5", "algo.n_steps=64", "steps=64", "eval.episodes=0", workers=1)
    assert summary["faults"] == {"timeout": 1}
