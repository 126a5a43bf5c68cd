"""Real clients at an address that a script listens at."""

import contextlib
import json
import socket
import threading

import pytest
from peers import OverPipes, OverTcp, OverWebSocket, count, echo
from support import free_port
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from gymwire.envs import ConnectionFault, GymwireError, ProtocolError, make
from gymwire.envs.connections import audition

pytestmark = pytest.mark.slow


class Listener:
    def __init__(self, scheme, stack, timeout_s=5, **info):
        self.scheme, self.port, self._stack = scheme, free_port(), stack
        self.info = {"url": f"{scheme}://127.0.0.1:{self.port}", "listen": True, **info}
        self.env = self.another(timeout_s)
        stack.callback(self.env.env.connection.door().close)

    def another(self, timeout_s=5):
        env_class = OverWebSocket if self.scheme == "ws" else OverTcp
        return self._stack.enter_context(make(env_class, self.info, timeout_s=timeout_s))

    def raw(self):
        return self._stack.enter_context(socket.create_connection(("127.0.0.1", self.port), 5))

    def client(self, talk=echo, query="", greeting=None, **options):
        """Connected when it returns. It talks on a thread, and hangs up when `talk` returns."""
        if self.scheme == "ws":
            peer = self._stack.enter_context(connect(f"{self.info['url']}/{query}", close_timeout=0.1, **options))
            requests, send = peer, peer.send
        else:
            peer = self.raw()
            requests, send = peer.makefile("rb"), lambda text: peer.sendall(f"{text}\n".encode())
            if greeting:
                send(json.dumps(greeting))

        def run():
            with contextlib.suppress(OSError, ConnectionClosed), peer:
                talk(requests, send)
            if self.scheme == "tcp":
                requests.close()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread


@pytest.fixture
def listen():
    with contextlib.ExitStack() as stack:
        yield lambda scheme, **info: Listener(scheme, stack, **info)


def showing(n):
    def talk(requests, send):
        for _ in requests:
            send(json.dumps(count(n)))

    return talk


def silence(requests, send):
    list(requests)


both = pytest.mark.parametrize("scheme", ["ws", "tcp"])


@both
def test_each_client_is_a_world_and_a_surplus_one_takes_the_place_of_one_that_leaves(listen, scheme):
    def once(requests, send):
        next(iter(requests))
        send(json.dumps(count(1)))

    door = listen(scheme)
    first, second = door.env, door.another()
    door.client(once)
    assert first.reset()[0] == 1
    door.client(showing(2))
    assert second.reset()[0] == 2
    door.client(showing(3))
    with pytest.raises(ConnectionFault):
        first.step(0)
    assert (first.reset()[0], second.step(0)[0]) == (3, 2)


@both
def test_a_client_that_left_while_it_waited_is_passed_over(listen, scheme):
    door = listen(scheme)
    door.client(lambda *_: None).join()
    door.client(showing(2))
    assert door.env.reset()[0] == 2


@both
def test_silent_clients_keep_no_other_out(listen, scheme, monkeypatch):
    monkeypatch.setattr(audition, "HEAD_START_S", 0.1)
    door = listen(scheme)
    door.raw()
    silent = [door.client(silence) for _ in range(3)]
    door.client(lambda _, send: send("hello") if scheme == "tcp" else None).join()
    door.client()
    door.env.reset()
    assert [door.env.step(amount)[1] for amount in (1, 0)] == [1, 0]
    for thread in silent:
        thread.join(5)
        assert not thread.is_alive()


def test_what_is_no_websocket_is_turned_away_with_a_reason(listen):
    door = listen("ws")
    for greeting in (b"\x16\x03\x01 nonsense\r\n\r\n", b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", b"a" * 40_000):
        stray = door.raw()
        with contextlib.suppress(ConnectionError):
            stray.sendall(greeting)
            assert b" 101 " not in stray.recv(100)
    door.client(showing(2))
    assert door.env.reset()[0] == 2


@pytest.mark.parametrize(
    ("info", "client", "is_let_in"),
    [
        ({}, {"origin": "http://localhost:8000"}, False),
        ({}, {"origin": "null"}, False),
        ({}, {"origin": "http://127.0.0.1:PORT"}, True),
        ({}, {"origin": "http://rebound.example:PORT"}, False),
        ({"origins": ["http://Localhost:8000/"]}, {"origin": "http://localhost:8000"}, True),
        ({"origins": "http://localhost:8000"}, {"origin": "http://localhost:8001"}, False),
        ({"origins": [None]}, {"origin": "null"}, True),
        ({"token": False}, {"origin": "http://localhost:8000"}, False),
        ({"token": "s+é"}, {"origin": "http://a.example", "query": "?token=s+%C3%A9"}, True),
        ({"token": 1234}, {"additional_headers": {"Authorization": "Bearer 1234"}}, True),
        ({"token": "sesame"}, {"query": "?token=sesam"}, False),
        ({"token": "sesame", "origins": ["http://a.example"]}, {"origin": "http://a.example"}, False),
    ],
)
def test_a_page_is_let_in_only_by_its_origin_or_the_token(listen, info, client, is_let_in):
    door = listen("ws", **info)
    client = {key: value.replace("PORT", str(door.port)) if key == "origin" else value for key, value in client.items()}
    if is_let_in:
        door.client(showing(2), **client)
        assert door.env.reset()[0] == 2
    else:
        with pytest.raises(InvalidStatus, match="403"):
            door.client(**client)


def test_a_tcp_client_presents_the_token_as_its_first_frame(listen):
    door = listen("tcp", token="sesame")
    for greeting in ({"token": "wrong"}, ["sesame"], count(1)):
        door.client(showing(1), greeting=greeting).join(5)
    door.client(showing(2), greeting={"token": "sesame"})
    assert door.env.reset()[0] == 2


def test_an_accepted_websocket_takes_fragments_answers_pings_and_refuses_what_is_too_large(listen):
    door = listen("ws", max_frame_bytes=1000)
    with connect(door.info["url"], close_timeout=0.1) as client:

        def talk():
            client.recv()
            assert client.ping().wait(5)
            client.send(iter(json.dumps(count(7)).partition(",")))
            client.recv()
            client.send(json.dumps(count(0, info={"text": "x" * 1000})))

        threading.Thread(target=talk, daemon=True).start()
        assert door.env.reset()[0] == 7
        with pytest.raises(ProtocolError, match="larger than the limit of 1,000 bytes"):
            door.env.step(0)


def test_a_waiting_client_gets_its_pings_answered(listen):
    door = listen("ws")
    with connect(door.info["url"], close_timeout=0.1) as client:
        assert client.ping().wait(5)


def test_a_later_env_at_the_same_address_brings_its_own_rules(listen):
    door = listen("ws")
    door.client(showing(1))
    door.info["token"] = "sesame"
    guarded = door.another()
    guarded.env.connection.door()
    with pytest.raises(InvalidStatus, match="403"):
        door.client()
    door.client(showing(2), query="?token=sesame")
    assert guarded.reset()[0] == 2


def test_the_wait_for_a_client_has_a_deadline(listen):
    with pytest.raises(ConnectionFault, match="no client has connected"):
        listen("tcp", timeout_s=0.1).env.reset()


def test_an_address_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = make(OverTcp, {"port": taken.getsockname()[1], "listen": True})
        with pytest.raises(GymwireError, match=r"Cannot listen at 127\.0\.0\.1:\d+: Address already in use\. Change"):
            env.reset()


@pytest.mark.parametrize(
    ("env_class", "info", "message"),
    [
        (OverWebSocket, {"url": "ws://0.0.0.0:8765"}, "needs env.connection.token=SECRET.*token=false"),
        (OverTcp, {"host": "192.0.2.1", "port": 1}, "needs env.connection.token"),
        (OverTcp, {"port": 1, "token": True}, "must be the text that clients present"),
        (OverTcp, {"port": 1, "listen": 1}, "must be true or false"),
        (OverTcp, {"port": [1, 2]}, "one address for all replicas"),
        (OverWebSocket, {"url": "wss://127.0.0.1:1"}, "does not listen with TLS"),
        (OverWebSocket, {"url": "ws://127.0.0.1:1?token=a"}, "For a secret, set env.connection.token"),
        (OverWebSocket, {"url": "ws://127.0.0.1"}, "ws://HOST:PORT"),
        (OverWebSocket, {"url": "ws://:1", "origins": ["*"]}, "Write each whole"),
        (OverWebSocket, {"url": "ws://:1", "origin": "http://a"}, "Did you mean origins"),
        (OverPipes, {"command": "true"}, "ProcessConnection cannot listen"),
    ],
)
def test_wrong_settings_are_refused_before_anything_is_bound(env_class, info, message):
    with pytest.raises(GymwireError, match=message):
        make(env_class, {"listen": True} | info)
