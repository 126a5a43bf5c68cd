"""Nothing is scored or kept from after the last point at which each reply was seen to answer its own request."""

import asyncio
import contextlib
import json
import os
import random
import signal
import socket
from collections import deque
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from guessing import BRIEFLY, Coin, CoinServer, NameTheCoin, Table
from pydantic import Field
from support import callback, evaluated, resumed, rows_of, summary_of, train
from toys import Idle, Spy, spy

from gymwire.envs import Connection, GymwireError, ProtocolError, make
from gymwire.train.cli import run

pytestmark = pytest.mark.slow

DQN = ("algo=dqn", "algo.learning_starts=1000", "env.replicas=1", "eval.episodes=2")
UNASKED = "sent a frame that nobody asked for"


class Streams(Connection):
    async def connect(self):
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self._connection_info["port"])

    def close(self):
        self.writer.close()

    async def send(self, data):
        self.writer.write(json.dumps(data).encode() + b"\n")

    async def read(self):
        return json.loads(await self.reader.readuntil())


class Threads(Connection):
    """Its `read` cannot be cancelled."""

    async def connect(self):
        self.socket = socket.create_connection(("127.0.0.1", self._connection_info["port"]))
        self.lines = self.socket.makefile("rb")

    def close(self):
        self.socket.shutdown(socket.SHUT_RDWR)

    async def send(self, data):
        self.socket.sendall(json.dumps(data).encode() + b"\n")

    async def read(self):
        return json.loads(await asyncio.to_thread(self.lines.readline))


class OverStreams(NameTheCoin):
    connection_class = Streams


class OverThreads(NameTheCoin):
    connection_class = Threads


class ByHand(NameTheCoin):
    async def step(self, action):
        await self.connection.send(action.to_frame())
        return await self.connection.read()


class LogsIn(NameTheCoin):
    async def reset(self, seed=None):
        await super().reset(seed)
        return await super().reset(seed)


ENVS = ["guessing:NameTheCoin", *(f"{__name__}:{name}" for name in ("OverStreams", "OverThreads", "ByHand", "LogsIn"))]


def checkpoints():
    return [int(file.stem) for file in sorted(Path("run/checkpoints").iterdir())]


def assert_nothing_shifted_is_kept(server, sound_steps):
    assert checkpoints()[-1] == summary_of("run")["steps"] <= sound_steps
    assert summary_of("run")["eval_mean_reward"] is None and not summary_of("run")["finished"]
    assert all(int(row["step"]) <= checkpoints()[-1] for row in rows_of("run/episodes.csv"))
    server.extra = lambda *_: False
    resumed(f"steps={checkpoints()[-1] + 8}", "workers.count=0", spy())
    buffer = Spy.last.model.replay_buffer
    size = buffer.size()
    sides = buffer.observations[:size, 0, :2].argmax(1)
    np.testing.assert_array_equal(buffer.rewards[:size, 0], sides == buffer.actions[:size, 0, 0])
    np.testing.assert_array_equal(buffer.next_observations[:size, 0, 2], buffer.observations[:size, 0, 2] + 1)


@pytest.mark.parametrize("env", ENVS)
def test_one_extra_frame_stops_training_and_no_shifted_row_is_saved(env):
    with CoinServer(delay_s=0.01) as server:
        train(*server.overrides, f"env.id={env}", *DQN, "steps=24", "eval.episodes=0")
        server.extra = lambda _, steps: steps == 30
        with pytest.raises(ProtocolError, match=UNASKED):
            resumed("steps=64", "eval.episodes=2")
        assert checkpoints()[-1] == 24 and not Path("run/best").exists()
        assert_nothing_shifted_is_kept(server, 24)


@pytest.mark.parametrize("env", ENVS)
def test_an_evaluation_with_an_extra_frame_gives_no_score(env):
    with CoinServer() as server:
        train(*server.overrides, f"env.id={env}", *BRIEFLY, "env.replicas=2")
        server.delay_s, server.extra = 0.01, lambda table, _: table.age == 19
        with pytest.raises(ProtocolError, match=UNASKED):
            evaluated("run=run", "env.replicas=1", "eval.episodes=1")
    assert not Path("scored").exists()


def test_episodes_on_a_connection_that_was_lost_unchecked_are_played_again():
    with CoinServer() as server:
        rewards = train(*server.overrides, *BRIEFLY, "env.replicas=1")["eval_rewards"]
        first = server.steps
        server.delay_s = 0.02
        server.extra, server.drops = lambda _, steps: steps == first + 3, lambda steps: steps == first + 30
        try:
            assert evaluated("run=run")["eval_rewards"] == rewards
        except ProtocolError as error:
            # Two frames that arrive together give it away at once.
            assert UNASKED in str(error)


def made(port):
    return make(NameTheCoin, {"port": port})


def test_a_typed_env_behind_a_function_is_checked_too():
    with CoinServer(delay_s=0.05) as server, pytest.raises(ProtocolError, match=UNASKED):
        server.extra = lambda _, steps: steps == 25
        train(
            f"env.id={__name__}:made",
            f"env.kwargs.port={server.server_address[1]}",
            *DQN,
            "steps=32",
            "eval.episodes=0",
            "algo.learning_starts=0",
        )
    assert checkpoints() == [0]


def test_a_server_that_hangs_up_on_the_shifted_action_confirms_no_score():
    with CoinServer() as server:
        train(*server.overrides, *BRIEFLY, "env.replicas=1")
        server.delay_s, server.is_strict, server.extra = 0.02, True, lambda table, _: table.age == 5
        with pytest.raises(ProtocolError, match=UNASKED):
            evaluated("run=run", "eval.episodes=2")


class Ends(Idle):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def _on_rollout_start(self):
        if self.model.num_timesteps == 12:
            if self.how == "bug":
                raise RuntimeError("a bug")
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("how", ["bug", "signal"])
@pytest.mark.parametrize("is_shifted", [False, True])
def test_a_rescue_checkpoint_is_written_only_if_the_connections_are_in_step(how, is_shifted, workers, request, capsys):
    if workers:
        request.getfixturevalue("shared_ray")
    with CoinServer(delay_s=0.05) as server:
        server.extra = lambda _, steps: is_shifted and steps == 5
        words = [*server.overrides, *DQN, "algo.learning_starts=0", callback(f"{__name__}.Ends", how=how)]
        assert run("train", [*words, f"workers.count={workers}", "output=run"])
        assert checkpoints() == ([0] if is_shifted else [0, 12])
        assert (UNASKED in capsys.readouterr().err) == is_shifted
        assert_nothing_shifted_is_kept(server, 12)


@pytest.mark.parametrize("workers", [0, 1])
def test_that_holds_for_a_signal_in_the_middle_of_a_fragment(workers, request):
    if workers:
        request.getfixturevalue("shared_ray")

    def extra(_, steps):
        if steps == 260:
            os.kill(os.getpid(), signal.SIGTERM)
        return steps == 250

    with CoinServer(delay_s=0.02) as server:
        server.extra = extra
        assert run("train", [*server.overrides, *DQN, f"workers.count={workers}", "output=run"])
        assert checkpoints() == [0] and server.steps < 500


class Computes(Connection):
    """Has no queue: its `read` makes the reply up, and moves its world on."""

    async def connect(self):
        self.table = Table(random.Random())

    def close(self):
        pass

    async def send(self, data):
        self.request = data

    async def read(self):
        await asyncio.sleep(0.001)
        return self.table.answer(self.request)


class Lists(Computes):
    """Its `read` raises if nothing is there."""

    async def send(self, data):
        self.frames = deque([self.table.answer(data)])

    async def read(self):
        return self.frames.popleft()


class Computed(NameTheCoin):
    connection_class = Computes


class Listed(NameTheCoin):
    connection_class = Lists


class TwoFrames(NameTheCoin):
    async def step(self, action):
        await super().step(action)
        return await self.connection.read()


class Locks(Streams):
    async def connect(self):
        await super().connect()
        self.lock = asyncio.Lock()

    async def send(self, data):
        async with self.lock:
            await super().send(data)

    async def read(self):
        async with self.lock:
            return await super().read()


class Locked(NameTheCoin):
    connection_class = Locks


class Pumps(NameTheCoin):
    """Reads in a task of its own, which serves this object alone."""

    def __init__(self, connection_info):
        super().__init__(connection_info)
        self.frames = asyncio.Queue()

    async def connect(self):
        await super().connect()
        self.task = asyncio.create_task(self.pump())

    async def pump(self):
        with contextlib.suppress(ConnectionError):
            while True:
                self.frames.put_nowait(await self.connection.read())

    async def exchange(self, request):
        await self.connection.send(request)
        return await self.frames.get()


class Skips(NameTheCoin):
    async def exchange(self, request):
        await self.connection.send(request)
        while "beat" in (frame := await self.connection.read()):
            pass
        return frame


class Beats(Idle):
    """A heartbeat arrives while nothing is asked."""

    def _on_rollout_end(self):
        self.training_env.unwrapped.pool.on_envs(lambda env: env.env.connection.unread.append(b'{"beat": 1}'), [0])


@pytest.mark.parametrize(("env", "more"), [("Pumps", ()), ("Skips", (callback(f"{__name__}.Beats"),))])
def test_an_env_that_reads_for_itself_trains_on_one_connection(env, more):
    with CoinServer(seats=1) as server:
        often = ("checkpoint.every_s=0", "eval.every=128", "env.replicas=1", "env.timeout_s=5")
        summary = train(*server.overrides, f"env.id={__name__}:{env}", *BRIEFLY, *often, *more)
    assert (summary["faults"], summary["eval_episodes"], server.visits) == ({}, 4, 1)


def test_sound_connections_of_every_kind_learn_the_same():
    with CoinServer() as server:
        # The last of ENVS resets twice, and so draws other coins.
        others = [f"{__name__}:{name}" for name in ("Computed", "Listed", "TwoFrames", "Locked")]
        for number, env in enumerate([*ENVS[:-1], *others]):
            server.extra = lambda *_, env=env: "TwoFrames" in env
            often = ("checkpoint.every_s=0", "eval.every=128", "env.replicas=2")
            summary = train(*server.overrides, f"env.id={env}", *BRIEFLY, *often, output=str(number))
            assert summary["faults"] == {} and summary["eval_rewards"] == summary_of("0")["eval_rewards"]
            assert rows_of(f"{number}/episodes.csv") == rows_of("0/episodes.csv")


class Declared(Coin):
    observe_type: ClassVar[str] = "declared"
    is_done: bool = Field(alias="isDone")


def step_with(extras, **members):
    class Fixed(Computes):
        async def read(self):
            return {"observe_type": "coin", "side": 0, "age": 0, **(extras if "side" in self.request else {})}

    body = {"connection_class": Fixed, "REGISTER_OBSERVES": [Coin, Declared], **members}
    with make(type("Mine", (NameTheCoin,), body)) as env:
        env.reset()
        return env.step(0)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        *((key, "terminated") for key in ("Terminated", "isDone", "is_terminal", "DONE", "terminted", "termination")),
        *((key, "truncated") for key in ("Truncated", "isTruncated", "truncate")),
        *((key, "reward") for key in ("Reward", "rewards", "rewrd")),
    ],
)
def test_a_near_miss_of_a_frames_key_is_named(key, meant):
    with pytest.raises(GymwireError, match=f"'{key}'.*Did you mean \"{meant}\""):
        step_with({key: True})
    assert step_with({key: True, meant: False}) and step_with({key: True}, **{meant: lambda *_: False})


def test_other_keys_and_declared_fields_are_no_near_misses():
    others = ("total_reward", "max_reward", "drone", "zone", "none", "terrain", "toward", "forward", "time", "infos")
    assert step_with(dict.fromkeys(others, 1))[1:4] == (0, False, False)
    assert step_with({"observe_type": "declared", "isDone": True})[1:4] == (0, False, False)
