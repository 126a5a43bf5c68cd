"""A Ray worker on the learner's own machine, called over a Unix socket.

A Ray call takes about 2 ms after a pause, which is most of a short fragment's cost. This takes a tenth of that.
Ray still starts the worker, watches it and ends it.
"""

import contextlib
import socket
import tempfile
from typing import Any

from ..worker import WorkerMethod
from .base import COLLECTING, POLL_S, Reply, WorkerLost
from .channel import Payload, SocketChannel, unwrap, wrap
from .ray_host import RayHost
from .session import short_temp_root

# For a message that has begun to cross.
STALL_S = 30


class SocketHost(RayHost):
    """The host of a Ray worker on this machine, whose calls go around Ray."""

    _channel: SocketChannel | None = None
    _unanswered = False

    def ready(self) -> str:
        where = super().ready()
        # Only this user can enter the folder, so whoever connects is our worker.
        with tempfile.TemporaryDirectory(dir=short_temp_root()) as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/channel")
            listener.listen()
            if not self._get(self._actor.dial.remote(f"{folder}/channel"), STALL_S):
                raise WorkerLost("it did not call back")
            self._channel = SocketChannel(listener.accept()[0], STALL_S)
        return where

    def pack(self, method: WorkerMethod, shared: tuple[Any, ...], receivers: int) -> Any:
        return wrap(shared, is_plain=method in COLLECTING, apart=True)

    def close(self, gently: bool = True) -> None:
        if self._channel:
            self._channel.close()
        super().close(gently)

    def _deliver(self, method: WorkerMethod, shared: Any, own: Payload) -> None:
        self._outgoing: tuple[Any, Payload] | None = (method, own), shared
        self._flush()

    def _flush(self) -> None:
        """A call waits until the one before it, which the pool may have given up on, has been answered."""
        if self._channel and self._outgoing and not self._unanswered:
            outgoing, self._outgoing, self._unanswered = self._outgoing, None, True
            # The next `_receive` reports the loss.
            with contextlib.suppress(OSError):
                self._channel.send(*outgoing)

    def _receive(self) -> Reply | None:
        assert self._channel
        try:
            if not self._channel.wait(POLL_S):
                return None
            _, payload = self._channel.receive()
        except OSError:
            raise WorkerLost("its process is gone") from None
        self._unanswered, reply = False, unwrap(payload)
        if not self._outgoing:
            return reply
        self._listener.listen(reply.status)
        return self._flush()
