"""Values on their way between the learner and a worker, and the Unix socket that carries them on one machine."""

import contextlib
import os
import pickle
import select
import socket
import struct
import time
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np

# A pickle, and then the large arrays that were left out of it.
Payload = list[Any]

LARGE_BYTES = 2**15
# While messages come this quickly, a side stays awake for the next. A core that has slept is slow for a while.
QUICK_S = 0.002
_SIZE = struct.Struct("Q")


def wrap(value: Any, is_plain: bool = False, apart: bool = False) -> Payload:
    """A plain value holds no class or function of the user's. Arrays that are kept `apart` are not copied."""
    large: Payload = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if apart and (raw := buffer.raw()).nbytes >= LARGE_BYTES:
            large.append(raw)
            return False
        return True

    return [(pickle if is_plain else cloudpickle).dumps(value, 5, buffer_callback=stays_inside), *large]


def unwrap(payload: Payload) -> Any:
    return pickle.loads(payload[0], buffers=payload[1:])


class SocketChannel:
    """One end of a connected socket. Each message is a plain label and a payload."""

    def __init__(self, connected: socket.socket, stall_s: float | None) -> None:
        self._socket, self._readable = connected, select.poll()
        self._readable.register(connected, select.POLLIN)
        self._was_quick = False
        connected.settimeout(stall_s)
        # Room for a policy's weights, so that the two sides need not take turns.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)

    def send(self, label: Any, payload: Payload) -> None:
        head = pickle.dumps((label, payload[0], [len(array) for array in payload[1:]]))
        with self._whole_or_closed():
            for part in (_SIZE.pack(len(head)) + head, *payload[1:]):
                self._socket.sendall(part)

    def wait(self, timeout_s: float) -> bool:
        """Whether a message has begun to come, or the channel has ended, which `receive` then reports."""
        started = time.perf_counter()
        while self._was_quick and time.perf_counter() - started < QUICK_S and not self._readable.poll(0):
            os.sched_yield()
        is_ready = self._socket.fileno() < 0 or bool(self._readable.poll(timeout_s * 1000))
        self._was_quick = time.perf_counter() - started < QUICK_S
        return is_ready

    def has_message(self) -> bool:
        return bool(self._readable.poll(0))

    def receive(self) -> tuple[Any, Payload]:
        with self._whole_or_closed():
            label, pickled, sizes = pickle.loads(self._read(*_SIZE.unpack(self._read(_SIZE.size))))
            return label, [pickled, *map(self._read, sizes)]

    def close(self) -> None:
        self._socket.close()

    @contextlib.contextmanager
    def _whole_or_closed(self) -> Iterator[None]:
        """After half a message, as Ctrl-C may leave it, nobody can tell where the next one starts."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _read(self, size: int) -> memoryview:
        whole = rest = np.empty(size, np.uint8).data
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise ConnectionError("the other side has closed the channel")
            rest = rest[count:]
        return whole
