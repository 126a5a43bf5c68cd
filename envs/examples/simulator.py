"""A WebSocket simulator of a few small tasks, with delays and faults on request.

Each connection has its own world. It listens on loopback and prints `ready PORT`, or with --dial is the client.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
from typing import Any

import gymnasium
import uvloop
from picows import WSError, WSFrame, WSListener, WSMsgType, WSTransport, ws_connect, ws_create_server
from pydantic_core import from_json, to_json

from .ledger import STEPS

# The spread of the log-normal delay.
SIGMA = 0.6
SLOWNESS = 4
RESET = {"action_type": "env.reset", "seed": None}
# What a real-time world does until its first action, in any of the tasks.
RESTING = {"action_type": "rest", "direction": "left", "torque": 0.0, "choice": 0}


class GymnasiumWorld:
    """One connection's copy of a Gymnasium env, whose observation is sent as the `FIELDS`."""

    ID: str
    TAG: str
    FIELDS: tuple[str, ...]

    def __init__(self) -> None:
        self.env = gymnasium.make(self.ID, disable_env_checker=True)

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["action_type"] == "env.reset":
            self.state, reward, terminated, truncated = self.env.reset(seed=request["seed"])[0], 0.0, False, False
        else:
            self.state, reward, terminated, truncated, *_ = self.step(request)
        frame = {"observe_type": self.TAG, **dict(zip(self.FIELDS, self.state.tolist(), strict=True))}
        return frame | {"reward": reward, "terminated": terminated, "truncated": truncated}

    def step(self, request: dict[str, Any]) -> tuple[Any, ...]:
        raise NotImplementedError


class CartPoleWorld(GymnasiumWorld):
    """One connection's CartPole."""

    ID, TAG, FIELDS = "CartPole-v1", "cartpole.state", ("x", "x_dot", "theta", "theta_dot")

    def step(self, request: dict[str, Any]) -> tuple[Any, ...]:
        return self.env.step(int(request["direction"] == "right"))


class TreadmillWorld(CartPoleWorld):
    """CartPole's messages with nothing to learn, so that episodes stay 200 steps long on average."""

    def step(self, request: dict[str, Any]) -> tuple[Any, ...]:
        return self.state, 1.0, random.random() < 1 / 200, False


class PendulumWorld(GymnasiumWorld):
    """One connection's Pendulum."""

    ID, TAG, FIELDS = "Pendulum-v1", "pendulum.state", ("cos", "sin", "speed")

    def step(self, request: dict[str, Any]) -> tuple[Any, ...]:
        return self.env.step([request["torque"]])


class LedgerWorld:
    """One connection's ledger."""

    serials = itertools.count()

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["action_type"] == "env.reset":
            self.entry, reward = {"episode": next(self.serials), "step": 0, "last": 0, "paid": 0.0}, 0.0
        else:
            reward = request["choice"] + self.entry["step"] / 100
            self.entry.update(step=self.entry["step"] + 1, last=request["choice"], paid=self.entry["paid"] + reward)
        ending = "truncated" if self.entry["episode"] % 2 else "terminated"
        return {"observe_type": "ledger.entry", **self.entry, "reward": reward, ending: self.entry["step"] == STEPS}


WORLDS = {"cartpole": CartPoleWorld, "treadmill": TreadmillWorld, "pendulum": PendulumWorld, "ledger": LedgerWorld}


class CrowdWorld:
    """One connection's agents, each in a world of its own. One whose episode ends starts the next at once.

    `listed` is the chance that a reply lists an agent. Otherwise its news waits.
    """

    def __init__(self, task: str, agents: int, listed: float) -> None:
        self.worlds, self.listed = [WORLDS[task]() for _ in range(agents)], listed

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["action_type"] == "env.reset":
            seeds = itertools.repeat(None) if request["seed"] is None else itertools.count(request["seed"])
            self.news = {
                agent: [world.answer(RESET | {"seed": next(seeds)})] for agent, world in enumerate(self.worlds)
            }
            return self.reply(list(self.news))
        for action in request["agents"]:
            world = self.worlds[action["agent"]]
            frame = world.answer(action)
            self.news[action["agent"]] = [frame, world.answer(RESET)] if has_ended(frame) else [frame]
        return self.reply([agent for agent in self.news if random.random() < self.listed])

    def reply(self, agents: list[int]) -> dict[str, Any]:
        return {"agents": [{"agent": agent, **frame} for agent in agents for frame in self.news.pop(agent)]}


def has_ended(frame: dict[str, Any]) -> bool:
    return frame.get("terminated") or frame.get("truncated") or False


class Session(WSListener):
    """One connection, with its delays and faults."""

    numbers = itertools.count(1)

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.world = (
            CrowdWorld(options.task, options.agents, options.listed) if options.agents else WORLDS[options.task]()
        )
        is_slow = options.slow_every and next(self.numbers) % options.slow_every == 0
        self.latency_s = options.latency_ms / 1000 * (SLOWNESS if is_slow else 1)

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        if frame.msg_type == WSMsgType.CLOSE:
            transport.disconnect()
        elif frame.msg_type == WSMsgType.TEXT:
            self.take(transport, from_json(frame.get_payload_as_bytes()))

    def take(self, transport: WSTransport, request: dict[str, Any]) -> None:
        options, reply = self.options, to_json(self.world.answer(request))
        delay_s = self.latency_s and self.latency_s * random.lognormvariate(-SIGMA * SIGMA / 2, SIGMA)
        delay_s += options.reset_ms / 1000 * (request["action_type"] == "env.reset")
        delay_s += options.stall_s * (random.random() < options.stall)
        if delay_s:
            asyncio.get_running_loop().call_later(delay_s, self.deliver, transport, reply)
        else:
            self.deliver(transport, reply)

    def deliver(self, transport: WSTransport, reply: bytes) -> None:
        if random.random() < self.options.drop:
            transport.disconnect(graceful=False)
        elif not transport.is_disconnected:
            transport.send(WSMsgType.TEXT, reply[: len(reply) // 2] if random.random() < self.options.garble else reply)


class RealTimeSession(Session):
    """One connection to a world that does not wait. At each tick it repeats the latest action, or starts over.

    Each frame has `idle`, the ticks since the last request.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self.reset: dict[str, Any] | None = RESET
        self.action, self.idle = RESTING, 0

    def on_ws_connected(self, transport: WSTransport) -> None:
        self.tick(transport, asyncio.get_running_loop().time())

    def take(self, transport: WSTransport, request: dict[str, Any]) -> None:
        self.idle = 0
        if request["action_type"] == "env.reset":
            self.reset = request
        else:
            self.action = request

    def tick(self, transport: WSTransport, due: float) -> None:
        frame = self.world.answer(self.reset or self.action) | {"first": bool(self.reset), "idle": self.idle}
        self.reset, self.idle = RESET if has_ended(frame) else None, self.idle + 1
        self.deliver(transport, to_json(frame))
        if not transport.is_disconnected:
            loop = asyncio.get_running_loop()
            due = max(due + self.options.tick_ms / 1000, loop.time())
            loop.call_at(due, self.tick, transport, due)


async def dial(options: argparse.Namespace) -> None:
    """Again and again."""
    while True:
        with contextlib.suppress(OSError, WSError):
            transport, _ = await ws_connect(lambda: session_for(options), options.dial)
            await transport.wait_disconnected()
        await asyncio.sleep(0.1)


def session_for(options: argparse.Namespace) -> Session:
    return RealTimeSession(options) if options.tick_ms else Session(options)


async def serve(options: argparse.Namespace) -> None:
    if options.dial:
        print("ready", 0, flush=True)
        await asyncio.gather(*(dial(options) for _ in range(options.clients)))
    server = await ws_create_server(lambda _: session_for(options), "127.0.0.1", options.port, backlog=4096)
    print("ready", server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=WORLDS)
    parser.add_argument("--port", type=int, default=0, help="default: any free one")
    parser.add_argument("--latency-ms", type=float, default=0, help="the mean delay of a reply")
    parser.add_argument("--reset-ms", type=float, default=0, help="how much longer a reset takes")
    parser.add_argument(
        "--slow-every", type=int, default=0, help=f"one connection in so many is {SLOWNESS} times slower"
    )
    parser.add_argument("--drop", type=float, default=0, help="the share of replies that cut the connection instead")
    parser.add_argument("--garble", type=float, default=0, help="the share of replies that lose their second half")
    parser.add_argument("--stall", type=float, default=0, help="the share of replies that come --stall-s late")
    parser.add_argument("--stall-s", type=float, default=2)
    parser.add_argument("--dial", metavar="URL", help="connect to a run that listens there")
    parser.add_argument("--clients", type=int, default=1, help="how many connections --dial keeps open")
    parser.add_argument("--agents", type=int, default=0, help="so many agents on each connection")
    parser.add_argument("--listed", type=float, default=1, help="the chance that a reply lists an agent")
    parser.add_argument("--tick-ms", type=float, default=0, help="run in real time, with a frame at each tick")
    uvloop.run(serve(parser.parse_args()))
