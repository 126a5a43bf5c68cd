"""A Ray worker on the learner's own machine, called over a Unix socket.

A Ray call takes about 2 ms after a pause, which is most of a short fragment's cost. This takes a tenth of that.
Ray still starts the worker, watches it and ends it.
"""

import pickle
import select
import socket
import struct
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from .hosts import POLL_S, Reply, WorkerLost
from .remote import RayHost
from .session import short_temp_root

# For a message that has begun to cross.
STALL_S = 30


class DirectHost(RayHost):
    _line: Connection | None = None
    _unanswered = False

    def ready(self) -> str:
        where = super().ready()
        # Only this user can enter the folder, so whoever connects is our worker.
        with tempfile.TemporaryDirectory(dir=short_temp_root()) as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/line")
            listener.listen()
            if not self._get(self._actor.dial.remote(f"{folder}/line"), STALL_S):
                raise WorkerLost("it did not call back")
            accepted, _ = listener.accept()
        for deadline in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            accepted.setsockopt(socket.SOL_SOCKET, deadline, struct.pack("ll", STALL_S, 0))
        self._line, self._readable = Connection(accepted.detach()), select.poll()
        self._readable.register(self._line, select.POLLIN)
        return where

    def pack(self, shared: tuple[Any, ...], receivers: int) -> Any:
        return cloudpickle.dumps(shared)

    def close(self, gently: bool = True) -> None:
        if self._line:
            self._line.close()
        super().close(gently)

    def _deliver(self, method: str, shared: Any, own: bytes) -> None:
        self._outgoing: bytes | None = pickle.dumps((method, shared, own))
        self._flush()

    def _flush(self) -> None:
        """A call waits until the one before it, which the pool may have given up on, has been answered."""
        if self._line and self._outgoing and not self._unanswered:
            outgoing, self._outgoing, self._unanswered = self._outgoing, None, True
            try:
                self._line.send_bytes(outgoing)
            except OSError:
                self._line.close()

    def _receive(self) -> Reply | None:
        assert self._line
        try:
            if not self._line.closed and not self._readable.poll(POLL_S * 1000):
                return None
            payload = self._line.recv_bytes()
        except (OSError, EOFError):
            raise WorkerLost("its process is gone") from None
        self._unanswered, reply = False, pickle.loads(payload)
        if not self._outgoing:
            return reply
        self._learner.listen(reply.news)
        return self._flush()
