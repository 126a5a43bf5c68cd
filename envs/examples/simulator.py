"""A WebSocket simulator of a few small tasks, with delays and faults on request.

Each connection has its own world. It listens on loopback and prints `ready PORT`.
"""

import argparse
import asyncio
import itertools
import random
from typing import Any

import gymnasium
import uvloop
from picows import WSFrame, WSListener, WSMsgType, WSTransport, ws_create_server
from pydantic_core import from_json, to_json

from .ledger import STEPS

# The spread of the log-normal delay.
SIGMA = 0.6
SLOWNESS = 4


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
            self.entry, reward = {"episode": next(self.serials), "step": 0, "last": 0}, 0.0
        else:
            reward = request["choice"] + self.entry["step"] / 100
            self.entry.update(step=self.entry["step"] + 1, last=request["choice"])
        ending = "truncated" if self.entry["episode"] % 2 else "terminated"
        return {"observe_type": "ledger.entry", **self.entry, "reward": reward, ending: self.entry["step"] == STEPS}


WORLDS = {"cartpole": CartPoleWorld, "treadmill": TreadmillWorld, "pendulum": PendulumWorld, "ledger": LedgerWorld}


class Session(WSListener):
    """One connection, with its delays and faults."""

    numbers = itertools.count(1)

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.world = options, WORLDS[options.task]()
        is_slow = options.slow_every and next(self.numbers) % options.slow_every == 0
        self.latency_s = options.latency_ms / 1000 * (SLOWNESS if is_slow else 1)

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        if frame.msg_type == WSMsgType.CLOSE:
            transport.disconnect()
        elif frame.msg_type == WSMsgType.TEXT:
            options, request = self.options, from_json(frame.get_payload_as_bytes())
            reply = to_json(self.world.answer(request))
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


async def serve(options: argparse.Namespace) -> None:
    server = await ws_create_server(lambda _: Session(options), "127.0.0.1", options.port, backlog=4096)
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
    uvloop.run(serve(parser.parse_args()))
