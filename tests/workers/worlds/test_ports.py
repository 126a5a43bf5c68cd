"""No two simulators get the same port, and nothing else takes it while they boot.

The kernel is left few ports to choose from, so that what could collide by chance does.
"""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from namespaces import needs_namespaces, run_isolated
from support import wait_until

from gymwire.envs.errors import GymwireError
from gymwire.workers.worlds.simulators import Simulator

pytestmark = needs_namespaces

SPARE = range(65528, 65536)
NEVER_BINDS = "sh -c 'exec sleep 200' %port%"
OWNER = f"""
import sys
from gymwire.workers.worlds.simulators import Simulator
print(flush=True)
input()
simulators = [Simulator({NEVER_BINDS!r}, index, "booting") for index in range(2)]
print(*(each.port for each in simulators), flush=True)
input()
"""
SERVER = """
import socket, sys
server = socket.socket()
server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, int(sys.argv[2]))
server.bind((sys.argv[1], int(sys.argv[3])))
server.listen()
print("ready")
while True:
    server.accept()[0].close()
"""


def set_ephemeral_ports(first=1024, last=SPARE.start - 1):
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text(f"{first} {last}")


@contextlib.contextmanager
def launched(count, command=NEVER_BINDS):
    with contextlib.ExitStack() as stack:
        simulators = []
        for index in range(count):
            simulators.append(Simulator(command, index, "simulator"))
            stack.callback(simulators[-1].stop)
        yield simulators


def ports_of(simulators):
    return sorted(each.port for each in simulators)


def start_together_then_kill():
    set_ephemeral_ports()
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        owners = [stack.enter_context(subprocess.Popen([sys.executable, "-c", OWNER], **pipes)) for _ in range(4)]
        for owner in owners:
            stack.callback(owner.kill)
            owner.stdout.readline()
        for owner in owners:
            print(file=owner.stdin, flush=True)
        assert sorted(int(port) for owner in owners for port in owner.stdout.readline().split()) == list(SPARE)
    wait_until(lambda: "gymwire" not in Path("/proc/self/net/unix").read_text(), 10)
    with launched(len(SPARE)) as simulators:
        assert ports_of(simulators) == list(SPARE)


def test_processes_that_start_together_share_no_port_and_hold_none_once_killed():
    run_isolated(start_together_then_kill)


def restart_with_one_port_left():
    set_ephemeral_ports()
    with launched(len(SPARE) - 1) as simulators:
        for simulator in simulators * 3:
            (left,) = set(SPARE) - set(ports_of(simulators))
            simulator.restart()
            assert simulator.port == left
    with pytest.raises(GymwireError, match="no such program") as _held_traceback:
        Simulator("no-such-simulator %port%", 0, "missing")
    with launched(len(SPARE)) as simulators:
        assert ports_of(simulators) == list(SPARE)


def test_a_restart_takes_another_port_and_every_ending_gives_its_port_back():
    run_isolated(restart_with_one_port_left)


def serve_on_the_only_free_port(host, reuses):
    set_ephemeral_ports()
    closed, *busy, free = SPARE
    # The side that closes first lingers in TIME_WAIT, where only SO_REUSEADDR could bind.
    with socket.create_server(("127.0.0.1", closed)) as server, socket.create_connection(server.getsockname(), 10):
        server.accept()[0].close()
    addresses = [("127.0.0.1", socket.AF_INET), ("127.0.0.2", socket.AF_INET), ("0.0.0.0", socket.AF_INET)]
    addresses += [("::1", socket.AF_INET6)] * socket.has_dualstack_ipv6()
    with contextlib.ExitStack() as stack:
        for port, (address, family) in zip(busy, addresses * 2, strict=False):
            stack.enter_context(socket.create_server((address, port), family=family))
        for _ in range(10):
            with launched(1) as (simulator,):
                assert simulator.port == free
        with launched(1, ["python", "-c", SERVER, host, reuses, "%port%"]) as (simulator,):
            assert wait_until(simulator.take_output) == "ready\n"
            socket.create_connection(("127.0.0.1", free), 10).close()


@pytest.mark.parametrize("reuses", [0, 1])
@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_the_port_can_be_bound_in_any_way(host, reuses):
    run_isolated(serve_on_the_only_free_port, host, reuses)


def connect_until_no_port_is_left(first, last):
    set_ephemeral_ports(first, last)
    with launched(4) as simulators, contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 80)))
        with pytest.raises(OSError, match="Cannot assign"):
            for _ in range(last - first + 2):
                stack.enter_context(socket.create_connection(server.getsockname(), 10))
        for port in ports_of(simulators):
            socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize("ephemeral", [(40000, 40019), (65516, 65535)])
def test_outgoing_connections_cannot_take_the_port_of_a_booting_simulator(ephemeral):
    run_isolated(connect_until_no_port_is_left, *ephemeral)


def launch_where_every_port_is_ephemeral():
    set_ephemeral_ports(1024, 65535)
    with launched(4) as simulators:
        assert len(set(ports_of(simulators))) == 4


def test_simulators_start_even_where_every_port_is_ephemeral():
    run_isolated(launch_where_every_port_is_ephemeral)
