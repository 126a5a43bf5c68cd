"""Runs whose clients dial in."""

import contextlib
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import psutil
import pytest
from sabotage import check_replay_buffer, check_rollout_buffers, saboteur
from support import callback, evaluated, free_port, is_listening, resumed, rows_of, running_simulator, train, wait_until
from toys import Spy
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from gymwire.envs import ConnectionFault, GymwireError
from gymwire.envs.connections import audition
from gymwire.envs.examples.ledger import Ledger
from gymwire.envs.examples.simulator import LedgerWorld
from gymwire.envs.recipe import recipe_for
from gymwire.train.cli import run
from gymwire.workers.acting.jobs import Jobs
from gymwire.workers.worker import Worker
from gymwire.workers.worlds.spec import ReplicaSpec

pytestmark = pytest.mark.slow

LEDGER = "env.id=gymwire.envs.examples.ledger:Ledger"
PPO = ("algo.n_steps=32", "algo.batch_size=64", "algo.n_epochs=1")
CLIENT = "python -m gymwire.envs.examples.simulator ledger --dial"


@pytest.fixture
def url():
    return f"ws://127.0.0.1:{free_port()}"


def listening(url):
    return LEDGER, f"env.connection.url={url}", "env.connection.listen=true"


def test_one_address_serves_all_workers_and_the_ledger_has_no_wrong_row_under_faults(
    shared_ray, simulator, url, capsys
):
    simulator("ledger", "--dial", f"{url}?token=sesame-1", "--clients", 5, "--drop", 0.003, "--garble", 0.002)
    more = "env.connection.token=sesame-1", "env.replicas=4", "steps=8192", "eval.every=4096", "eval.episodes=6"
    summary = train(*listening(url), *PPO, *more, saboteur("worker", [4]), workers=2)
    assert f"Listening at {url}." in capsys.readouterr().out
    assert summary["faults"].keys() >= {"dropped", "worker"} and summary["eval_episodes"] == 6
    check_rollout_buffers(Spy.last, "free")
    assert {row["worker"] for row in rows_of("run/episodes.csv")} == {"0", "1"}
    assert not is_listening(int(url.rpartition(":")[2]))


class Doorman(Spy):
    """Before some rollouts, ends the only client and starts two others."""

    def __init__(self, url):
        super().__init__()
        self.url = url

    def _on_rollout_start(self):
        super()._on_rollout_start()
        if len(self.weights) == 4:
            Doorman.clients.close()
            Doorman.clients.enter_context(running_simulator("ledger", "--dial", self.url, "--clients", 2))


def test_a_run_begins_with_its_first_client_and_goes_on_with_whoever_comes(url):
    with contextlib.ExitStack() as Doorman.clients:
        Doorman.clients.enter_context(running_simulator("ledger", "--dial", url))
        dqn = "algo=dqn", "algo.train_freq=16", "steps=2000"
        summary = train(*listening(url), *dqn, callback(f"{__name__}.Doorman", url=f"'{url}'"))
        assert (summary["faults"], summary["eval_episodes"]) == ({"dropped": 1}, 20)
        assert len({row["replica"] for row in rows_of("run/episodes.csv")}) >= 2
        assert resumed("steps=2200", "callbacks=[]")["finished"]
        assert evaluated("run=run")["eval_mean_length"] == 20
        assert run("check", list(listening(url))) == 0


def test_strays_before_the_first_client_are_counted_and_stop_nothing(url):
    def visit():
        port = int(url.rpartition(":")[2])
        wait_until(lambda: is_listening(port))
        clients.enter_context(socket.create_connection(("127.0.0.1", port)))
        for reply in (json.dumps({"observe_type": "other"}), "hello", json.dumps([1])):
            with connect(url) as stray:
                stray.recv()
                stray.send(reply)
                list(stray)
        clients.enter_context(connect(url))
        clients.enter_context(running_simulator("ledger", "--dial", url))

    with contextlib.ExitStack() as clients:
        threading.Thread(target=visit, daemon=True).start()
        summary = train(*listening(url), *PPO, "env.replicas=1", "steps=128", "eval.episodes=2", "env.timeout_s=60")
    assert summary["faults"] == {"stray": 2, "garbled": 1}
    assert "has no observe_type 'other'" in rows_of("run/faults.csv")[0]["message"]


class Killer(Spy):
    def _on_rollout_start(self):
        super()._on_rollout_start()
        if len(self.weights) == 2:
            next(child for child in psutil.Process().children() if "--dial" in child.cmdline()).kill()


@pytest.mark.parametrize("has_own_port", [True, False])
def test_launched_clients_find_their_address_bound_and_are_restarted(url, has_own_port):
    launch = f"env.launch={CLIENT} {'ws://127.0.0.1:%port%' if has_own_port else url}", "env.launch_per=replica"
    dqn = "algo=dqn", "algo.train_freq=50", "steps=400", "eval.episodes=2"
    summary = train(*listening(url), *launch, "env.replicas=2", *dqn, callback(f"{__name__}.Killer"))
    assert summary["faults"] == {"dropped": 1, "simulator": 1}
    assert check_replay_buffer(Spy.last.model.replay_buffer) == 1


def test_the_wait_for_clients_ends_with_a_reason(url):
    with pytest.raises(GymwireError, match=rf"No client at {url} has answered within 0\.6 s \(env.patience_s\)"):
        train(*listening(url), "env.patience_s=0.6")
    with pytest.raises(GymwireError, match=r"(?s)ended with code 3 before it answered.*no licence"):
        train(*listening(url), "env.launch=sh -c 'echo no licence; exit 3'")
    with pytest.raises(GymwireError, match=r"Each replica needs a client.*env.launch_per=replica"):
        train(*listening(url), "env.launch=sh -c 'sleep 60' %port%", "env.launch_timeout_s=1")


class Once:
    """A ledger that dials once, and takes `loading_s` for its first reply. Without that, it never answers."""

    def __init__(self, url, loading_s=None):
        wait_until(lambda: is_listening(int(url.rpartition(":")[2])))
        self.socket, self.replies = connect(url, close_timeout=0.1).__enter__(), 0
        threading.Thread(target=self.talk, args=[loading_s], daemon=True).start()

    def talk(self, loading_s):
        world = LedgerWorld()
        with contextlib.suppress(ConnectionClosed):
            for request in self.socket:
                if loading_s is not None:
                    time.sleep(loading_s * (not self.replies))
                    self.socket.send(json.dumps(world.answer(json.loads(request))))
                    self.replies += 1


@pytest.mark.timeout(200)
def test_slow_clients_are_all_kept_and_a_silent_one_holds_up_neither_the_start_nor_an_evaluation(url, monkeypatch):
    monkeypatch.setattr(audition, "HEAD_START_S", 0.1)
    monkeypatch.setattr(Jobs.drain, "__defaults__", (0.2,))
    with ThreadPoolExecutor() as threads:
        clients = threads.submit(lambda: [Once(url), *(Once(url, 1) for _ in range(3))])
        summary = train(*listening(url), *PPO, "steps=2048", "eval.every=512", "env.timeout_s=250")
        assert not summary["faults"] and all(client.replies > 20 for client in clients.result()[1:])
        threads.submit(lambda: [Once(url), Once(url, 0)])
        assert evaluated("run=run", "env.period_s=0.002", "eval.episodes=3", "env.timeout_s=250")["eval_episodes"] == 3
    with pytest.raises(GymwireError, match=f"No client at {url} has made a step"):
        evaluated("run=run", "env.patience_s=0.3")


class Dawdling(gymnasium.Wrapper):
    def reset(self, **arguments):
        self.env.reset(**arguments)
        for _ in range(5):
            Dawdling.during_reset()
            observation, *_, info = self.env.step(0)
        return observation, info


def test_a_replica_is_not_lent_while_its_new_client_is_being_reset_and_outlives_its_own_patience(url):
    connection = {"url": url, "listen": True}
    recipe = recipe_for(Ledger, connection=connection, wrappers=[Dawdling], patience_s=0.1)
    with contextlib.closing(Worker(0, range(1), lambda: None)) as worker:
        worker.start(ReplicaSpec(recipe, (0,)))
        (replica,), seen = worker.replicas, []
        Dawdling.during_reset = lambda: seen.append(replica.has_client())
        for _ in range(2):
            for _ in range(15):
                assert not worker.look_for_client()
            client = Once(url, 0)
            wait_until(worker.look_for_client)
            assert replica.has_client()
            replica.step(0)
            client.socket.close()
            with pytest.raises(ConnectionFault):
                replica.step(0)
    assert seen == [False] * 10
