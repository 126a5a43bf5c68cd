"""Checks of a private Ray that has started: where the kernel says it listens, and whom it answers.

`ray.init` returns once the agents and the first workers listen, so those are seen too. Later workers are not,
but Ray starts them with the same command.
"""

import contextlib
import ipaddress
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from ..internals.ray_internals import GCS_READ_METHOD, TOKEN_HEADER, refusal

CALL_TIMEOUT_S = 30
EXIT_TIMEOUT_S = 2
# The kernel's socket tables, each with the state in which a socket takes packets from anyone.
LISTENING_STATES = {"tcp": "0A", "tcp6": "0A", "udp": "07", "udp6": "07"}


class Snapshot(NamedTuple):
    """What this process had before Ray started, and which is therefore not Ray's."""

    children: set[psutil.Process]
    sockets: set[str]


class Listener(NamedTuple):
    """A socket that takes connections."""

    host: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int
    # As a link in /proc/PID/fd names it.
    socket: str


def snapshot() -> Snapshot:
    with _observing():
        return Snapshot(set(psutil.Process().children()), _sockets_of(psutil.Process()))


def require_loopback(before: Snapshot, gcs_address: str) -> None:
    """Raise unless all that has come to listen since the snapshot, here or in a new child's tree, is on loopback."""
    with _observing():
        driver = psutil.Process()
        processes = {driver, *driver.children(recursive=True)} - before.children
        for child in before.children:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes -= set(child.children(recursive=True))
        owners = {socket: process for process in processes for socket in _sockets_of(process) - before.sockets}
        listeners = [listener for listener in _listeners() if listener.socket in owners]
        exposed = {
            owners[socket].name(): f"{host} port {port}" for host, port, socket in listeners if not host.is_loopback
        }
    if exposed:
        places = ", ".join(f"{name} on {address}" for name, address in exposed.items())
        raise refusal(f"it listens beyond loopback ({places})")
    # Seeing nothing wrong means nothing if Ray's sockets cannot be seen at all.
    if not any(gcs_address in (f"{host}:{port}", f"[{host}]:{port}") for host, port, _ in listeners):
        raise refusal(f"its control server at {gcs_address} is not among the sockets that it is seen to listen on")


def require_token(gcs_address: str, token: str) -> None:
    """Raise unless the GCS answers a call that has the token, and refuses one with none or with a wrong one."""
    for what, offered, expected in (
        ("without the token", None, "UNAUTHENTICATED"),
        ("with the token", token, "OK"),
        ("with a wrong token", "0" * len(token), "UNAUTHENTICATED"),
    ):
        if (status := _status_of_call(gcs_address, offered)) != expected:
            outcome = "was accepted" if status == "OK" else f"ended with {status}"
            raise refusal(f"a call {what} {outcome}")


def _status_of_call(gcs_address: str, token: str | None) -> str:
    import grpc

    # A proxy named in the environment would be sent the token.
    options = [("grpc.enable_http_proxy", 0)]
    if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
        files = [Path(os.environ[f"RAY_TLS_{name}"]).read_bytes() for name in ("CA_CERT", "SERVER_KEY", "SERVER_CERT")]
        channel = grpc.secure_channel(gcs_address, grpc.ssl_channel_credentials(*files), options)
    else:
        channel = grpc.insecure_channel(gcs_address, options)
    headers = ((TOKEN_HEADER, f"Bearer {token}"),) if token else ()
    with channel:
        return channel.unary_unary(GCS_READ_METHOD).future(b"", CALL_TIMEOUT_S, headers).code().name


@contextlib.contextmanager
def _observing() -> Iterator[None]:
    try:
        yield
    except (OSError, psutil.Error) as error:
        raise refusal(f"where it listens cannot be seen ({error})") from None


def _sockets_of(process: psutil.Process) -> set[str]:
    deadline = time.monotonic() + EXIT_TIMEOUT_S
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            try:
                return {name for name in _open_files(process.pid) if name.startswith("socket:")}
            except PermissionError:
                # Only root may look into a process that is ending.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
    return set()


def _open_files(pid: int) -> Iterator[str]:
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(link)


def _listeners() -> Iterator[Listener]:
    """psutil would read the tables again for each process, at 10 ms a time, and Ray starts a worker for each CPU."""
    for name, listening in LISTENING_STATES.items():
        table = Path("/proc/self/net", name)
        if name.endswith("6") and not table.exists():
            continue
        for row in table.read_text().splitlines()[1:]:
            _, local, _, state, _, _, _, _, _, inode, *_ = row.split()
            if state == listening:
                digits, port = local.split(":")
                # The address is printed as 32-bit words in the machine's byte order.
                words = struct.iter_unpack("=I", bytes.fromhex(digits))
                host = ipaddress.ip_address(b"".join(struct.pack(">I", *word) for word in words))
                yield Listener(getattr(host, "ipv4_mapped", None) or host, int(port, 16), f"socket:[{inode}]")
