"""Length prefixes, HTTP and MQTT, against real servers."""

import contextlib
import json
import queue
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import paho.mqtt.client as mqtt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from peers import Add, OverTcp, OverWebSocket, count
from support import broker, free_port

from gymwire.envs import ConnectionFault, GymwireError, HttpConnection, MqttConnection, ProtocolError, make
from gymwire.envs.adapters import real_time
from gymwire.envs.connections.base import Inbox
from gymwire.envs.connections.framing import LengthPrefixed

pytestmark = pytest.mark.slow


class OverHttp(OverWebSocket):
    connection_class = HttpConnection


class OverMqtt(OverWebSocket):
    connection_class = MqttConnection


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.binary(max_size=300)), st.integers(1, 400))
def test_prefixed_payloads_arrive_whole_however_the_bytes_are_cut(payloads, piece):
    inbox = Inbox(300)
    stream, data = LengthPrefixed(inbox, "big"), b"".join(struct.pack(">I", len(each)) + each for each in payloads)
    for start in range(0, len(data), piece):
        stream.data_received(data[start : start + piece])
    assert (list(inbox.payloads), inbox.failure) == (payloads, None)


@pytest.mark.parametrize(("order", "layout"), [("little", "<I"), ("big", ">I")])
def test_a_length_prefix_has_the_order_that_was_asked_for_and_a_limit(order, layout):
    def serve():
        with server.accept()[0] as peer, peer.makefile("rb") as file:
            request = json.loads(file.read(*struct.unpack(layout, file.read(4))))
            reply = json.dumps(count(request["seed"]), indent=1).encode()
            peer.sendall(struct.pack(layout, len(reply)) + reply)
            file.read(5)
            peer.sendall(b"\xff" * 4)
            file.read()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        with make(OverTcp, {"port": server.getsockname()[1], "length_prefix": order}) as env:
            assert env.reset(seed=7)[0] == 7
            with pytest.raises(ProtocolError, match="larger than the limit"):
                env.step(0)


@pytest.fixture
def http():
    """A server that adds up each session's amounts. An amount of 2 gets the `status` of the path."""
    totals, cookies = {}, []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            amount = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("amount", 0)
            session = self.headers["Gymwire-Session"]
            cookies.append(
                self.headers["Cookie"] in (None, f"id={session}")
                and bool(self.headers["Cookie"]) == (session in totals)
            )
            totals[session] = totals.get(session, 0) + amount
            body = json.dumps(count(totals[session])).encode()
            self.send_response(int(self.path[1:]) if amount == 2 else 200)
            for header in (("Content-Length", len(body)), ("Set-Cookie", f"id={session}"), ("Location", "/200")):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        url = f"http://127.0.0.1:{server.server_port}"

        def connect(status=200, **info):
            return stack.enter_context(make(OverHttp, {"url": f"{url}/{status}", **info}))

        connect.totals = totals
        yield connect
    assert all(cookies)


def test_each_http_connection_is_a_session_with_its_own_cookies(http):
    first, second = http(), http()
    first.reset(), second.reset()
    assert [env.step(1)[0] for env in (first, first, second, first)] == [1, 2, 1, 3]


@pytest.mark.parametrize(("status", "error"), [(503, ConnectionFault), (404, ProtocolError), (307, ProtocolError)])
def test_a_failed_post_is_not_repeated_and_the_next_reset_starts_a_new_session(http, status, error):
    env = http(status)
    env.reset()
    with pytest.raises(error, match=f"status {status}"):
        env.step(2)
    assert env.reset()[0] == 0


@pytest.mark.parametrize("status", [503, 204])
def test_the_safe_action_reaches_the_same_session_after_an_error_or_a_timeout(http, status):
    env = http(status)
    env.env.safe_action = lambda: Add(amount=1)
    env.reset()
    env.session.timeout_s = 0.3
    with pytest.raises(ConnectionFault):
        env.step(2)
    assert list(http.totals.values()) == [3]


def test_a_server_that_only_answers_can_be_polled_in_real_time(http, monkeypatch):
    monkeypatch.setattr(real_time, "GRACE_S", 0.05)
    with make(OverHttp, http().env.connection_info, period_s=0.01) as env:
        assert [env.reset()[0], env.step(1)[0], env.step(1)[0], env.reset()[0]] == [0, 1, 2, 2]


def test_a_response_over_the_limit_is_refused(http):
    with pytest.raises(ProtocolError, match="larger than the limit"):
        http(max_frame_bytes=10).reset()


@pytest.mark.parametrize(("env_class", "url"), [(OverHttp, "http://127.0.0.1:{}"), (OverMqtt, "mqtt://127.0.0.1:{}/a")])
def test_nobody_at_the_address_is_a_fault(env_class, url):
    with pytest.raises(ConnectionFault, match="could not connect") as caught:
        make(env_class, {"url": url.format(free_port())}).reset()
    assert caught.value.kind == "unreachable"


def test_mqtt_pairs_requests_with_replies_skips_a_retained_frame_and_notices_the_brokers_end():
    def answer(client, _, message):
        client.publish("lab/one/observe", json.dumps(count(json.loads(message.payload).get("amount", 5))))

    device, subscribed = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2), queue.Queue()
    device.on_message, device.on_subscribe = answer, lambda *_: subscribed.put(True)
    with contextlib.ExitStack() as stack:
        with broker() as port:
            device.connect("127.0.0.1", port)
            device.loop_start()
            stack.callback(device.loop_stop)
            device.publish("lab/one/observe", json.dumps(count(99)), retain=True)
            device.subscribe("lab/one/action")
            subscribed.get(timeout=10)
            env = stack.enter_context(make(OverMqtt, {"url": f"mqtt://127.0.0.1:{port}/lab/one"}))
            assert [env.reset()[0], env.step(1)[0], env.step(0)[0]] == [5, 1, 0]
            device.disconnect()
        with pytest.raises(ConnectionFault, match="the broker failed"):
            env.step(1)


@pytest.mark.parametrize(
    ("env_class", "info", "message"),
    [
        (OverTcp, {"port": 1, "length_prefix": 4}, "little or big"),
        (OverHttp, {"url": "ws://127.0.0.1"}, "http://HOST:PORT or https://HOST"),
        (OverMqtt, {"url": "mqtt://127.0.0.1"}, "Give a prefix"),
        (OverMqtt, {"url": "mqtt://127.0.0.1/a", "observe_topic": "a/+"}, "one observe topic"),
        (OverMqtt, {"url": "mqtt://127.0.0.1/a", "observe_topic": "a/action"}, "must differ"),
    ],
)
def test_wrong_settings_are_named(env_class, info, message):
    with pytest.raises(GymwireError, match=message):
        make(env_class, info)
