"""The bundled connections, against real sockets and processes."""

import base64
import contextlib
import io
import itertools
import json
import socket
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import trustme
from peers import Add, InProcess, OverPipes, OverTcp, OverWebSocket, count, echo, tcp_server, websocket_server
from support import ROOT, wait_until

from gymwire.envs import Action, ConnectionFault, ConsoleEnv, ConsoleOutput, GymwireError, ProtocolError, make, play
from gymwire.envs.recipe import recipe_for


@pytest.fixture(params=["ws", "tcp"])
def connect(request):
    """`connect(talk)` is an env whose other side is `talk`."""
    env_class, server = (OverWebSocket, websocket_server) if request.param == "ws" else (OverTcp, tcp_server)
    with contextlib.ExitStack() as stack:

        def connect(talk, timeout_s=None, subclass=lambda base: base, **info):
            url = f"{request.param}://127.0.0.1:{stack.enter_context(server(talk))}"
            return stack.enter_context(make(subclass(env_class), {"url": url, **info}, timeout_s=timeout_s))

        yield connect


def always(reply):
    def talk(requests, send):
        for _ in requests:
            send(reply)

    return talk


def in_pieces(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)]


def test_each_action_gets_its_own_reply(connect):
    env = connect(echo)
    env.reset()
    assert [env.step(amount)[1:3] for amount in (1, 0, 2)] == [(1, False), (0, False), (2, True)]


@pytest.mark.parametrize("piece", [None, 100_000])
def test_a_large_frame_arrives_whole_or_in_fragments(connect, piece):
    info = {"text": "好" * 2**20}
    text = json.dumps(count(info=info), ensure_ascii=False)
    assert connect(always(in_pieces(text, piece) if piece else text)).reset()[1] == info


@pytest.mark.parametrize("piece", [None, 500])
def test_a_frame_past_the_size_limit_is_refused(connect, piece):
    text = json.dumps(count(padding="x" * 5000))
    with pytest.raises(ProtocolError, match=r"limit of 1,000 bytes.*max_frame_bytes"):
        connect(always(in_pieces(text, piece) if piece else text), max_frame_bytes=1000).reset()


def test_a_frame_past_the_nesting_limit_is_refused(connect):
    with pytest.raises(ProtocolError, match="nested deeper than the limit of 200"):
        connect(always("[" * 100_000)).reset()


@pytest.mark.parametrize("late", [False, True])
def test_a_greeting_is_noticed_even_if_it_looks_like_a_reply(connect, late):
    def talk(requests, send):
        requests = iter(requests)
        first = [next(requests)] if late else []
        send(json.dumps(count(99)))
        echo(itertools.chain(first, requests), send)

    with pytest.raises(ProtocolError, match="nobody asked for"):
        connect(talk).reset()


def test_a_frame_that_comes_between_steps_is_noticed(connect):
    senders = []
    env = connect(lambda requests, send: (senders.append(send), echo(requests, send)))
    env.reset()
    senders[0](json.dumps(count(99)))
    wait_until(lambda: env.unwrapped.env.connection.unread)
    with pytest.raises(ProtocolError, match=r"nobody asked for.*99"):
        env.step(1)


def test_an_env_can_read_a_greeting_itself(connect):
    def greeted(base):
        class Greeted(base):
            async def connect(self):
                await super().connect()
                self.greeting = await self.connection.read()

        return Greeted

    env = connect(lambda requests, send: (send('{"hello": 1}'), echo(requests, send)), subclass=greeted)
    env.reset()
    assert (env.step(1)[1], env.unwrapped.env.greeting) == (1, {"hello": 1})


def test_a_late_reply_is_never_taken_for_the_next_one(connect):
    given_up = threading.Event()

    def talk(requests, send):
        for request in requests:
            if json.loads(request).get("amount") == 2:
                given_up.wait()
            echo([request], send)

    env = connect(talk)
    env.reset()
    env.session.timeout_s = 0.05
    with pytest.raises(ConnectionFault, match=r"no reply within 0\.05 s") as caught:
        env.step(2)
    given_up.set()
    env.session.timeout_s = 30
    assert (caught.value.kind, env.reset()[0].tolist(), env.step(1)[1]) == ("timeout", [0], 1)


@pytest.mark.parametrize(("reply", "kind"), [(None, "dropped"), ('{"observe_', "garbled")])
def test_a_failed_exchange_is_a_fault_and_the_next_reset_reconnects(connect, reply, kind):
    def talk(requests, send):
        for request in requests:
            if json.loads(request).get("amount") == 2:
                return reply and send(reply)
            echo([request], send)
        return None

    env = connect(talk)
    env.reset()
    with pytest.raises(ConnectionFault) as caught:
        env.step(2)
    env.reset()
    assert (caught.value.kind, env.step(1)[1]) == (kind, 1)


def test_an_address_where_nothing_listens_is_named_without_its_secrets():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ConnectionFault, match=f"could not connect to ws://me:<redacted>@{address}") as caught:
            make(OverWebSocket, {"url": f"ws://me:hunter2@{address}/?key=hunter2"}).reset()
    assert "hunter2" not in str(caught.value)


def test_wss_sends_headers_and_a_login_only_to_a_trusted_server():
    authority, context, seen = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    with websocket_server(ssl=context, process_request=lambda _, request: seen.append(request)) as port:
        info = {"url": f"wss://me:p%40ss@127.0.0.1:{port}/sim?room=1", "headers": {"X-Team": "blue"}}
        with pytest.raises(ConnectionFault, match="CERTIFICATE_VERIFY_FAILED"):
            make(OverWebSocket, info).reset()
        with pytest.raises(GymwireError, match=r"ca_file=absent\.pem"):
            make(OverWebSocket, {**info, "ca_file": "absent.pem"}).reset()
        with make(OverWebSocket, {**info, "ca_file": str(Path("ca.pem").absolute())}) as env:
            env.reset()
            assert env.step(1)[1] == 1
    [request] = seen
    assert (request.path, request.headers["X-Team"]) == ("/sim?room=1", "blue")
    assert request.headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_a_refused_handshake_gives_its_status():
    refusing = websocket_server(process_request=lambda socket, _: socket.respond(401, "No."))
    with refusing as port, pytest.raises(ConnectionFault, match="401"):
        make(OverWebSocket, {"url": f"ws://127.0.0.1:{port}"}).reset()


@pytest.mark.parametrize(
    ("code", "reason", "expected"),
    [(1011, "", "1011 (its handler failed)"), (4001, "no seat", "4001 (no seat)"), (None, "", "connection (no reason")],
)
def test_a_closed_connection_gives_the_servers_code_and_reason(code, reason, expected):
    closing = websocket_server(lambda socket, _: (socket.recv(), socket.close(code, reason)))
    with closing as port, pytest.raises(ConnectionFault) as fault:
        make(OverWebSocket, {"url": f"ws://127.0.0.1:{port}"}).reset()
    assert expected in str(fault.value)


def test_pings_are_answered_between_steps():
    sockets = []
    server = websocket_server(lambda socket, send: (sockets.append(socket), echo(socket, send)))
    with server as port, make(OverWebSocket, {"url": f"ws://127.0.0.1:{port}"}) as env:
        env.reset()
        assert sockets[0].ping().wait(30)


@pytest.mark.parametrize(
    ("env_class", "info", "complaint"),
    [
        (OverWebSocket, {}, "must look like ws://"),
        (OverWebSocket, {"url": "http://127.0.0.1"}, "must look like ws://"),
        (OverWebSocket, {"uri": "ws://127.0.0.1"}, "Did you mean url"),
        (OverWebSocket, {"url": "ws://127.0.0.1", "headers": {"A": "b\nC: d"}}, "one line"),
        (OverTcp, {"port": 1, "max_frame_bytes": "big"}, "max_frame_bytes"),
        (OverTcp, {"host": "127.0.0.1"}, "tcp://HOST:PORT"),
        (OverTcp, {"port": 70_000}, "tcp://HOST:PORT"),
        (OverTcp, {"port": "%port%"}, "env.launch is null"),
        (OverTcp, {"port": []}, "empty list"),
        (OverPipes, {}, "env.connection.command"),
    ],
)
def test_wrong_connection_settings_are_refused_before_connecting(env_class, info, complaint):
    with pytest.raises(GymwireError, match=complaint):
        make(env_class, info)


@pytest.mark.parametrize(
    ("connection", "expected"),
    [
        ({"port": [7, 8]}, [{"port": 7}, {"port": 8}, {"port": 7}]),
        ([{"a": 1}, {"a": 2}], [{"a": 1}, {"a": 2}, {"a": 1}]),
        ({"url": "sim-%index%:%port%"}, [{"url": f"sim-{index}:9"} for index in range(3)]),
        ({"command": ["sim", "%index%"]}, [{"command": ["sim", index]} for index in range(3)]),
    ],
)
def test_each_replica_gets_its_own_endpoint(connection, expected):
    recipe = recipe_for(InProcess, connection=connection)
    assert [recipe.build(index, 9).env.connection_info for index in range(3)] == expected


CHILD = """
import json, os, subprocess, sys
helper = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
for line in sys.stdin:
    amount = json.loads(line).get("amount", 0)
    if amount == 2:
        os._exit(1)
    print(json.dumps({"observe_type": "count", "n": amount, "info": {"pids": [os.getpid(), helper.pid]}}))
"""


def have_ended(pids):
    def lives(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    return wait_until(lambda: not any(map(lives, pids)), 20)


def test_a_child_that_dies_is_replaced_and_none_outlives_its_env():
    with make(OverPipes, {"command": ["python", "-c", CHILD]}) as env:
        first = env.reset()[1]["pids"]
        with pytest.raises(ConnectionFault, match="child process ended"):
            env.step(2)
        second = env.reset()[1]["pids"]
        assert env.step(1)[0].tolist() == [1]
    assert first != second and have_ended(first + second)


@pytest.mark.slow
def test_a_child_does_not_outlive_an_owner_that_is_killed():
    code = f"""
import os, peers, gymwire.envs
env = gymwire.envs.make(peers.OverPipes, {{"command": ["python", "-c", {CHILD!r}]}})
print(env.reset()[1]["pids"], flush=True)
os.kill(os.getpid(), 9)
"""
    with psutil.Popen([sys.executable, "-c", code], cwd=ROOT / "tests", stdout=subprocess.PIPE) as owner:
        assert have_ended(json.loads(owner.stdout.readline()))


def test_a_missing_program_is_named():
    with pytest.raises(GymwireError, match="Cannot start 'no-such-simulator'"):
        make(OverPipes, {"command": "no-such-simulator --fast"}).reset()


def test_the_console_prints_actions_and_observes_lines(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("你好\nbye\n"))
    with make(ConsoleEnv) as env:
        env.reset()
        assert env.unwrapped.observe.text == "你好"
        env.step(ConsoleOutput(text="欢迎"))
        assert env.unwrapped.observe.text == "bye"
    assert capsys.readouterr().out == "> 欢迎\n> "


def test_play_reads_actions_explains_bad_lines_and_restarts_episodes(monkeypatch, capsys):
    class Say(Action):
        action_type = "say"
        text: str
        loud: bool = False

    class Talking(InProcess):
        REGISTER_ACTIONS = [Add, Say]

    lines = ["add 1", "ad 1", "add 7", 'say text="a', 'say text="12 3" loud=true', "say txet=a text=b", "add amount=2"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    env = Talking({"frames": [count(), count(1, reward=5), count(2), count(terminated=True)]})
    play(env)
    assert [list(frame.values()) for frame in env.connection.sent[1:]] == [
        ["add", 1],
        ["say", "12 3", True],
        ["add", 2],
        ["env.reset", None],
    ]
    output = capsys.readouterr().out
    for text in ("Count(n=1.0)  reward=5", "mean add?", "Add.amount", "Cannot read", "mean text?", "episode ended"):
        assert text in output
