"""A small typed Env, and real servers in this process for it to talk to."""

import contextlib
import json
import socketserver
import threading
from typing import ClassVar, Literal

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from gymwire.envs import Action, Connection, Env, Observe, ProcessConnection, TcpConnection, WebSocketConnection


class Count(Observe):
    observe_type: ClassVar[str] = "count"
    n: float


class Add(Action):
    action_type: ClassVar[str] = "add"
    amount: Literal[0, 1, 2]


class OverWebSocket(Env):
    REGISTER_OBSERVES = [Count]
    REGISTER_ACTIONS = [Add]
    connection_class = WebSocketConnection


class OverTcp(OverWebSocket):
    connection_class = TcpConnection


class OverPipes(OverWebSocket):
    connection_class = ProcessConnection


class Canned(Connection):
    """Answers with `connection_info["frames"]` in turn, and then with the last of them."""

    async def connect(self):
        self.sent = []

    def close(self):
        pass

    async def send(self, data):
        self.sent.append(data)

    async def read(self):
        frames = self._connection_info["frames"]
        return frames[min(len(self.sent), len(frames)) - 1]


class InProcess(OverWebSocket):
    connection_class = Canned


def count(n=0, **others):
    return {"observe_type": "count", "n": n, **others}


def echo(requests, send):
    """`n` is the amount that was asked for, and so is the reward. An amount of 2 ends the episode."""
    for request in requests:
        amount = json.loads(request).get("amount", 0)
        send(json.dumps(count(amount, reward=amount, terminated=amount == 2)))


@contextlib.contextmanager
def websocket_server(talk=echo, **options):
    """Yields the port. `talk(requests, send)` runs on a thread for each connection."""

    def handle(socket):
        with contextlib.suppress(ConnectionClosed):
            talk(socket, socket.send)

    with serve(handle, "127.0.0.1", 0, close_timeout=0.1, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.socket.getsockname()[1]


@contextlib.contextmanager
def tcp_server(talk=echo):
    class Handler(socketserver.StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self):
            with contextlib.suppress(ConnectionError):
                talk(self.rfile, self.send)

        def send(self, pieces):
            for piece in [f"{pieces}\n"] if isinstance(pieces, str) else [*pieces, "\r\n"]:
                self.wfile.write(piece.encode())

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
