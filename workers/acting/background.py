"""A call that goes on while the worker takes others."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any


class BackgroundCall:
    """A function that mostly waits for the event loop, on a thread of its own."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function, self._future = function, concurrent.futures.Future[Any]()

    def start(self) -> None:
        threading.Thread(target=self._run, name="gymwire-background", daemon=True).start()

    def has_ended(self, timeout_s: float = 0) -> bool:
        return bool(concurrent.futures.wait([self._future], timeout_s).done)

    def result(self) -> Any:
        """Once it has ended. Raises what the function has raised."""
        return self._future.result(0)

    def _run(self) -> None:
        try:
            self._future.set_result(self._function())
        except BaseException as error:
            self._future.set_exception(error)
