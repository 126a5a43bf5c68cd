"""The simulator's side of the examples that speak JSON lines."""

import argparse
import contextlib
import json
import random
import socketserver
import sys
from collections.abc import Callable, Generator
from typing import Any

# One episode: it yields each frame and is sent the action that answers it.
Episode = Generator[dict[str, Any], dict[str, Any]]
World = Callable[[random.Random], Episode]


def converse(world: World, requests: Any, replies: Any) -> None:
    """Write one line for each line that is read."""
    rng = random.Random()
    episode = world(rng)
    for request in map(json.loads, requests):
        if request["action_type"] == "env.reset":
            if request["seed"] is not None:
                rng.seed(request["seed"])
            frame = next(episode := world(rng))
        else:
            frame = episode.send(request)
        replies.write(json.dumps(frame, ensure_ascii=False).encode() + b"\n")
        replies.flush()


def serve(world: World) -> None:
    """On stdin and stdout or, with `--port`, on loopback with a world for each connection."""
    parser = argparse.ArgumentParser(description=world.__doc__)
    parser.add_argument("--port", type=int, help="0 picks a free one")
    port = parser.parse_args().port
    if port is None:
        converse(world, sys.stdin.buffer, sys.stdout.buffer)
        return

    class Session(socketserver.StreamRequestHandler):
        """One client's connection."""

        disable_nagle_algorithm = True

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):
                converse(world, self.rfile, self.wfile)

    class Server(socketserver.ThreadingTCPServer):
        """A server with a thread for each client."""

        allow_reuse_address = daemon_threads = True
        request_queue_size = 4096

    with Server(("127.0.0.1", port), Session) as server:
        print("ready", server.server_address[1], flush=True)
        server.serve_forever()
