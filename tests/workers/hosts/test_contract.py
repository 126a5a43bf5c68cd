"""What holds for a worker wherever it lives: in this process, behind a Unix socket, or behind Ray's own calls."""

import contextlib
import os
import threading
import time

import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from toy_envs import Breaks, Dice

from gymwire.envs import ConnectionFault, GymwireError
from gymwire.envs.examples.ledger import Ledger
from gymwire.envs.recipe import recipe_for
from gymwire.train.sources.even_source import EvenSource
from gymwire.train.sources.free_source import FreeSource
from gymwire.train.stopwatch import Stopwatch
from gymwire.workers.hosts.base import Placement, PoolListener
from gymwire.workers.hosts.local_host import LocalHost
from gymwire.workers.hosts.ray_host import RayHost
from gymwire.workers.hosts.socket_host import SocketHost
from gymwire.workers.policies.probing import RecentObservations
from gymwire.workers.pool import Pool
from gymwire.workers.vec_env import PoolVecEnv
from gymwire.workers.worker import Worker
from gymwire.workers.worlds.calls import EnvCall
from gymwire.workers.worlds.scores import ScoreUnit
from gymwire.workers.worlds.spec import ReplicaSpec

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]


class Halt(Exception):
    pass


class Listener:
    def __init__(self):
        self.faults, self.halts = [], False

    def listen(self, status):
        self.faults += status.faults

    def check(self):
        if self.halts:
            self.halts = False
            raise Halt


def pool_in(host, env, listener, **settings):
    spec, count = ReplicaSpec(recipe_for(env, **settings), (0,)), 0 if host is LocalHost else 1
    remote_host = None if host is LocalHost else host
    pool = Pool(spec, 3, Placement(count=count), PoolListener(listener.listen, listener.check), remote_host)
    return contextlib.closing(pool)


def source_for(pool, kind=EvenSource):
    model = PPO("MlpPolicy", PoolVecEnv(pool, ScoreUnit()), n_steps=8, batch_size=24, seed=0)
    pool.begin()
    model._total_timesteps = 10**6
    model.set_logger(Logger(None, []))
    return kind(model, pool, RecentObservations(pool.observe()), Stopwatch({}), is_observed=True)


@pytest.fixture(scope="module", params=[LocalHost, SocketHost, RayHost])
def host(request):
    return request.param


@pytest.fixture(scope="module")
def listener():
    return Listener()


@pytest.fixture(scope="module")
def pool(host, listener):
    with pool_in(host, Dice, listener) as pool:
        yield pool


def test_the_same_seed_gives_the_same_fragment_as_in_this_process(host, pool):
    with pool_in(LocalHost, Dice, Listener()) as reference:
        ours, theirs = (source_for(each).fetch(20).raw for each in (pool, reference))
    np.testing.assert_equal(vars(ours), vars(theirs))
    assert {segment.ending for segment in ours.segments} == {"terminated", "truncated", "paused"}
    assert (pool.on_envs(lambda _: os.getpid(), [0]) == [os.getpid()]) == (host is LocalHost)


@pytest.mark.parametrize("size", [0, 10, 5_000_000])
def test_arrays_of_any_size_go_there_and_back_whole_and_writable(pool, size):
    sent = np.arange(size, dtype=np.float32)
    (back,) = pool.on_envs(lambda _: sent + 1, [1])
    np.testing.assert_array_equal(back, sent + 1)
    assert back.flags.writeable


def test_results_come_in_the_order_asked_for(pool):
    for index in range(3):
        pool.on_envs(EnvCall("colour", (index,), {}, assigns=True), [index])
    assert pool.on_envs(lambda env: env.colour, [2, 0, 2]) == [2, 0, 2]


def test_an_exception_reaches_the_caller_as_it_is_and_the_worker_goes_on(pool):
    with pytest.raises(AttributeError, match="nothing"):
        pool.on_envs(lambda env: env.nothing, [0])
    with pytest.raises(GymwireError, match="SystemExit"):
        pool.on_envs(lambda _: exit(3), [0])
    assert pool.ask_one(Worker.overlaps) is False


def test_a_call_that_was_given_up_does_not_answer_the_next(pool, listener):
    listener.halts = True
    with pytest.raises(Halt):
        pool.on_envs(lambda _: threading.Event().wait(0.3) or "old", [0])
    assert pool.on_envs(lambda _: "new", [0]) == ["new"]


def test_each_fault_is_told_once_and_cuts_at_most_one_segment(host, simulator):
    listener, url = Listener(), simulator("ledger", "--drop", 0.05)
    with pool_in(host, Ledger, listener, connection={"url": url}) as pool:
        fragment = source_for(pool).fetch(100).raw
    cuts = sum(segment.ending == "cut" for segment in fragment.segments)
    assert len(fragment.rewards) == 300 and 3 < cuts <= len(listener.faults) < cuts + 12


@pytest.mark.parametrize("blocking", [False, True])
def test_at_a_free_pace_a_worker_goes_on_between_calls_until_the_next_rollout_is_full(host, blocking):
    with pool_in(host, Breaks, Listener(), kwargs={"how": "never"}, blocking=blocking) as pool:
        source = source_for(pool, FreeSource)
        assert len(source.fetch(20).raw) == 60
        time.sleep(1)
        begun = sum(pool.on_envs(lambda env: env.unwrapped.count, range(3)))
        # Envs that never wait have no thread of their own in this process.
        assert begun == 120 or (host is LocalHost and not blocking and 60 <= begun < 120)
        assert len(source.fetch(20).raw) == 60


def test_a_bug_names_its_replica_and_a_closed_pool_says_so(host):
    with pool_in(host, Breaks, Listener(), kwargs={"how": "raise"}) as pool:  # noqa: SIM117
        with pytest.raises(GymwireError, match=r"(?s)Replica 0 failed with KeyError.*toy_envs\.py"):
            source_for(pool).fetch(40)
    with pytest.raises(GymwireError, match="closed"):
        pool.observe()


def test_a_lost_worker_is_replaced_with_what_was_set_on_its_envs(host, pool, listener):
    if host is LocalHost:
        pytest.skip("this process cannot be lost")
    pool.on_envs(EnvCall("colour", ("red",), {}, assigns=True), [1])
    (fault,) = pool.call(Worker.apply, lambda _: os._exit(1), own={0: ([0],)}, repeatable=False)
    assert isinstance(fault, ConnectionFault) and listener.faults[-1].kind == "worker"
    assert pool.on_envs(lambda env: env.colour, [1]) == ["red"]
