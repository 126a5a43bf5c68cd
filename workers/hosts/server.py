"""The inside of a worker's process: taking the learner's calls, and answering them."""

import contextlib
import gc
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ...envs.errors import GymwireError
from ..tracebacks import describe_bug
from ..worker import Worker, WorkerMethod, WorkerStatus
from .base import COLLECTING, POLL_S, Reply, answer
from .channel import Payload, SocketChannel, unwrap, wrap


class WorkerServer:
    """A worker that is called from another process, one call at a time.

    Arguments and results cross as pickles, which is faster than Ray's serialiser and leaves arrays writable.
    """

    def __init__(self, number: int, indices: range) -> None:
        self._worker = Worker(number, indices, self._check)
        self._closing = self._is_interrupted = False
        self._busy, self._telling = threading.Lock(), threading.Lock()
        self._thread, self._is_called = ThreadPoolExecutor(1, "gymwire-calls"), threading.Event()

    def call(self, method: WorkerMethod, shared: Payload, own: Payload) -> Payload:
        """A call through Ray, which may come on any of its threads."""
        self._is_called.set()
        reply = self._thread.submit(self._answer, method, shared, own, apart=False).result()
        self._is_called.clear()
        self._thread.submit(self._work_until, self._is_called.is_set)
        return reply

    def dial(self, path: str) -> bool:
        """Take calls over a Unix socket too."""

        def serve() -> None:
            with contextlib.closing(SocketChannel(connected, None)) as channel, contextlib.suppress(OSError):
                while True:
                    channel.wait(POLL_S)
                    (method, own), shared = channel.receive()
                    channel.send(None, self._answer(method, shared, own, apart=True))
                    self._work_until(channel.has_message)

        connected = socket.socket(socket.AF_UNIX)
        connected.connect(path)
        threading.Thread(target=serve, name="gymwire-calls", daemon=True).start()
        return True

    def status(self) -> WorkerStatus:
        with self._telling:
            return self._worker.status()

    def interrupt(self) -> None:
        self._is_interrupted = True

    def close(self) -> WorkerStatus:
        self._closing = True
        self._busy.acquire(timeout=1)
        self._worker.close()
        return self.status()

    def _answer(self, method: WorkerMethod, shared: Payload, own: Payload, apart: bool) -> Payload:
        with self._busy:
            self._is_interrupted = False
            try:
                result, error = answer(self._worker, method, (*unwrap(shared), *unwrap(own)))
            except Exception as obstacle:
                result, error = None, GymwireError(f"A worker cannot load what it was sent: {describe_bug(obstacle)}")
            if method is Worker.install:
                gc.freeze()
        status = self.status()
        try:
            is_plain = method in COLLECTING and bool(result) and not any(result.fragment.infos)
            reply = wrap(Reply(result, error, status), is_plain, apart)
            if error:
                unwrap(reply)
        except Exception as obstacle:
            about = describe_bug(error) if error else f"a result that cannot be sent to the learner: {obstacle}"
            reply = wrap(Reply(None, GymwireError(f"A worker's {method.__name__} ended with {about}"), status))
        return reply

    def _work_until(self, is_called: Callable[[], bool]) -> None:
        with self._busy:
            self._worker.work_until(lambda: self._closing or is_called())

    def _check(self) -> None:
        if self._closing or self._is_interrupted:
            raise GymwireError("The worker was told to stop.")
