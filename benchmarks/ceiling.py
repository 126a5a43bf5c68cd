"""What the wire allows: the replies per second of a client that answers each at once, and learns nothing.

python ceiling.py URL CONNECTIONS ACTION, where ACTION is the JSON that it answers with.
"""

import asyncio
import sys
import time

import uvloop
from picows import WSFrame, WSListener, WSMsgType, WSTransport, ws_connect

RESET = b'{"action_type": "env.reset", "seed": null}'
# Long enough for slow resets to have spread out.
SETTLING_S, MEASURING_S = 4, 12


class Answerer(WSListener):
    replies = 0

    def on_ws_connected(self, transport: WSTransport) -> None:
        transport.send(WSMsgType.TEXT, RESET)

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        if frame.msg_type == WSMsgType.TEXT:
            Answerer.replies += 1
            transport.send(WSMsgType.TEXT, RESET if b"true" in frame.get_payload_as_bytes() else sys.argv[3].encode())


async def measure(url: str, connections: int) -> float:
    for _ in range(connections):
        await ws_connect(Answerer, url)
    await asyncio.sleep(SETTLING_S)
    replies, start = Answerer.replies, time.perf_counter()
    await asyncio.sleep(MEASURING_S)
    return (Answerer.replies - replies) / (time.perf_counter() - start)


if __name__ == "__main__":
    print(uvloop.run(measure(sys.argv[1], int(sys.argv[2]))))
