"""TCP ports for simulators, which bind them a while after they are chosen."""

import errno
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path

from ...envs.errors import GymwireError

UNPRIVILEGED_PORTS = range(1024, 65536)


class PortReservation:
    """A free port that no other reservation on this machine gets, until this one is released or its process dies.

    The port itself stays unbound, since only a simulator with SO_REUSEADDR could share it. What is held is an
    abstract Unix socket named after it: like a port, that is unique in its network namespace and has no file.
    """

    def __init__(self) -> None:
        for port in _candidates():
            claim = _bind(socket.AF_UNIX, f"\0gymwire-port-{port}")
            if claim and _is_free(port):
                self.port, self._claim = port, claim
                return
            if claim:
                claim.close()
        raise GymwireError("No TCP port is free for env.launch. Start fewer simulators, or end other servers.")

    def release(self) -> None:
        self._claim.close()


def _candidates() -> Iterator[int]:
    """The kernel gives ephemeral ports to outgoing connections at any moment, so those are the last resort."""
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    # Services, and Ray's workers on a cluster, have their fixed ports below the ephemeral ones.
    above, below = range(last + 1, UNPRIVILEGED_PORTS.stop), range(UNPRIVILEGED_PORTS.start, first)
    for ports in filter(None, (above, below, range(first, last + 1))):
        # A port that was just released may still have clients. `random` would be seeded alike in every run.
        start = secrets.randbelow(len(ports))
        yield from ports[start:]
        yield from ports[:start]


def _is_free(port: int) -> bool:
    """Without SO_REUSEADDR and on every address, which is the most that a simulator can ask for."""
    for family in (socket.AF_INET, socket.AF_INET6) if socket.has_dualstack_ipv6() else (socket.AF_INET,):
        if not (probe := _bind(family, ("", port))):
            return False
        probe.close()
    return True


def _bind(family: socket.AddressFamily, address: str | tuple[str, int]) -> socket.socket | None:
    """None if the address is taken."""
    bound = socket.socket(family)
    try:
        bound.bind(address)
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return bound
