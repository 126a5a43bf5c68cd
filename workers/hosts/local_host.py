"""A worker in the learner's own process."""

import time
from typing import Any

from ..worker import Worker, WorkerMethod
from .base import POLL_S, PoolListener, Reply, answer


class LocalHost:
    """The host of a worker in this process. A call runs when its reply is polled."""

    def __init__(self, indices: range, listener: PoolListener) -> None:
        self._worker, self._listener, self._next_status = Worker(0, indices, self._meanwhile), listener, 0.0

    def ready(self) -> str:
        return "this process"

    def pack(self, method: WorkerMethod, shared: tuple[Any, ...], receivers: int) -> Any:
        return shared

    def send(self, method: WorkerMethod, shared: Any, own: tuple[Any, ...], silence_s: float) -> None:
        self._call = method, (*shared, *own)

    def poll(self) -> Reply:
        reply = Reply(*answer(self._worker, *self._call), self._worker.status())
        self._listener.listen(reply.status)
        return reply

    def interrupt(self) -> None:
        """A call has ended by the time anybody can ask."""

    def close(self, gently: bool = True) -> None:
        self._worker.close()
        self._listener.listen(self._worker.status())

    def _meanwhile(self) -> None:
        self._listener.check()
        if time.monotonic() > self._next_status:
            self._next_status = time.monotonic() + POLL_S
            self._listener.listen(self._worker.status())
