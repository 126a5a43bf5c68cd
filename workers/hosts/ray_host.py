"""A worker in a Ray actor."""

import contextlib
import os
import socket
import sys
import time
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from ..allocator import keep_freed_memory
from ..worker import WorkerMethod, WorkerStatus
from .base import COLLECTING, POLL_S, NoRoom, Placement, PoolListener, Reply, WorkerLost
from .channel import Payload, unwrap, wrap
from .server import WorkerServer
from .session import LearnerEnvironment, origin

CLOSE_S = 5
# Ray sends anything larger through its object store, once for every call that it is an argument of.
INLINE_BYTES = 100 * 1024


class GymwireWorker:
    """The Ray actor around a `WorkerServer`. Ray wraps every method of this class, so none is called from within."""

    def __init__(self, number: int, indices: range, origin: LearnerEnvironment | None) -> None:
        if origin:
            os.chdir(origin.folder)
            os.environ.update(origin.environment)
            sys.path[:] = dict.fromkeys([*origin.path, *sys.path])
        keep_freed_memory()
        self._server = WorkerServer(number, indices)

    def where(self) -> str:
        return f"{socket.gethostname()} ({ray.util.get_node_ip_address()}, pid {os.getpid()})"

    def call(self, method: WorkerMethod, shared: Payload, own: Payload) -> Payload:
        return self._server.call(method, shared, own)

    def dial(self, path: str) -> bool:
        return self._server.dial(path)

    def status(self) -> WorkerStatus:
        return self._server.status()

    def interrupt(self) -> None:
        self._server.interrupt()

    def close(self) -> WorkerStatus:
        return self._server.close()


class RayHost:
    """The host of a worker on any node of a Ray cluster."""

    def __init__(
        self, number: int, indices: range, placement: Placement, listener: PoolListener, replaces: bool
    ) -> None:
        self._placement, self._listener = placement, listener
        self._actor: Any = (
            ray.remote(GymwireWorker)
            .options(
                num_cpus=placement.cpus,
                resources=placement.resources,
                # Ray hands an actor that asks for nothing to a random node to place, which may be one that is gone.
                memory=1,
                label_selector=(_avoid_vanished_nodes() if replaces else {}) | placement.labels,
                scheduling_strategy="SPREAD",
                # One call at a time, beside a request for the status and one to close.
                max_concurrency=3,
                enable_task_events=False,
            )
            .remote(number, indices, origin())
        )
        self._reply = self._actor.where.remote()
        # A request for the status that has not been answered, and when it was made.
        self._request: Any = None
        self._requested = 0.0
        self._beats, self._heard, self._silence_s = -1, time.monotonic(), 0.0

    def ready(self) -> str:
        while (where := self._get(self._reply, POLL_S)) is None:
            self._listener.check()
            if time.monotonic() - self._heard > self._placement.wait_s:
                raise NoRoom(_no_room(self._placement))
        return where

    def pack(self, method: WorkerMethod, shared: tuple[Any, ...], receivers: int) -> Any:
        payload = wrap(shared)
        return ray.put(payload) if receivers > 1 and len(payload[0]) > INLINE_BYTES else payload

    def send(self, method: WorkerMethod, shared: Any, own: tuple[Any, ...], silence_s: float) -> None:
        self._deliver(method, shared, wrap(own, is_plain=not own or method in COLLECTING))
        self._heard, self._silence_s = time.monotonic(), silence_s

    def poll(self) -> Reply | None:
        reply = self._receive()
        if self._request:
            self._take_status(CLOSE_S if reply else 0)
        if reply:
            self._listener.listen(reply.status)
            return reply
        # Only time in which the worker was being asked counts against it: the pool may have been busy elsewhere.
        if (time.monotonic() - self._requested if self._request else self._requested - self._heard) > self._silence_s:
            raise WorkerLost(f"it was blocked for {self._silence_s:g} s, longer than env.timeout_s allows")
        if not self._request:
            self._request, self._requested = self._actor.status.remote(), time.monotonic()
        return None

    def interrupt(self) -> None:
        with contextlib.suppress(WorkerLost):
            self._get(self._actor.interrupt.remote(), CLOSE_S)

    def close(self, gently: bool = True) -> None:
        try:
            with contextlib.suppress(WorkerLost):
                if gently and (status := self._get(self._actor.close.remote(), CLOSE_S)):
                    if self._request:
                        self._take_status(0)
                    self._listener.listen(status)
        finally:
            ray.kill(self._actor)

    def _take_status(self, timeout_s: float) -> None:
        if status := self._get(self._request, timeout_s):
            self._request = None
            if status.beats != self._beats:
                self._beats, self._heard = status.beats, time.monotonic()
            self._listener.listen(status)

    def _deliver(self, method: WorkerMethod, shared: Any, own: Payload) -> None:
        self._reply = self._actor.call.remote(method, shared, own)

    def _receive(self) -> Reply | None:
        reply = self._get(self._reply, POLL_S)
        return reply and unwrap(reply)

    def _get(self, reference: Any, timeout_s: float) -> Any:
        try:
            return ray.get(reference, timeout=timeout_s)
        except GetTimeoutError:
            return None
        except RayError as error:
            raise WorkerLost(f"its process or its node is gone ({type(error).__name__})") from None


def _avoid_vanished_nodes() -> dict[str, str]:
    """A label selector. Ray takes up to a minute to notice that a node is gone, and places actors there meanwhile."""
    gone = []
    for node in (node for node in ray.nodes() if node["Alive"]):
        try:
            socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), timeout=2).close()
        except OSError:
            gone.append(node["NodeID"])
    return {"ray.io/node-id": f"!in({','.join(gone)})"} if gone else {}


def _no_room(placement: Placement) -> str:
    asked = {"CPU": placement.cpus, **placement.resources}
    available = ray.available_resources()
    free = ", ".join(f"{available.get(name, 0):g} {name}" for name in asked)
    overrides = ["workers.count", "workers.cpus", *(f"workers.resources.{name}" for name in placement.resources)]
    message = f"A worker found no place in {placement.wait_s:g} s. Each asks for "
    message += ", ".join(f"{amount:g} {name}" for name, amount in asked.items())
    if placement.labels:
        offered = [{key: node["Labels"].get(key) for key in placement.labels} for node in ray.nodes() if node["Alive"]]
        message += f" on a node labelled {placement.labels} (the nodes have {offered})"
        overrides.append("workers.labels")
    advice = f"Change {' or '.join(overrides)}, or raise workers.wait_s if nodes are on their way."
    return f"{message}, and the cluster has {free} free. {advice}"
