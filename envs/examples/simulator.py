"""A WebSocket simulator of the cartpole and ledger tasks, with delays and faults on request.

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


class CartPoleWorld:
    """One connection's CartPole."""

    def __init__(self) -> None:
        self.env = gymnasium.make("CartPole-v1", disable_env_checker=True)

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["action_type"] == "env.reset":
            state, reward, terminated, truncated = self.env.reset(seed=request["seed"])[0], 0.0, False, False
        else:
            state, reward, terminated, truncated, _ = self.env.step(int(request["direction"] == "right"))
        frame = dict(zip(("x", "x_dot", "theta", "theta_dot"), state.tolist(), strict=True))
        return {
            "observe_type": "cartpole.state",
            **frame,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
        }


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


class Session(WSListener):
    """One connection, with its delays and faults."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.world = CartPoleWorld() if options.task == "cartpole" else LedgerWorld()

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        if frame.msg_type == WSMsgType.CLOSE:
            transport.disconnect()
        elif frame.msg_type == WSMsgType.TEXT:
            options = self.options
            reply = to_json(self.world.answer(from_json(frame.get_payload_as_bytes())))
            delay_s = options.latency_ms and options.latency_ms / 1000 * random.lognormvariate(
                -SIGMA * SIGMA / 2, SIGMA
            )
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
    parser.add_argument("task", choices=["cartpole", "ledger"])
    parser.add_argument("--port", type=int, default=0, help="default: any free one")
    parser.add_argument("--latency-ms", type=float, default=0, help="the mean delay of a reply")
    parser.add_argument("--drop", type=float, default=0, help="the share of replies that cut the connection instead")
    parser.add_argument("--garble", type=float, default=0, help="the share of replies that lose their second half")
    parser.add_argument("--stall", type=float, default=0, help="the share of replies that come --stall-s late")
    parser.add_argument("--stall-s", type=float, default=2)
    uvloop.run(serve(parser.parse_args()))
