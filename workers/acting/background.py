"""Calls that go on while the worker takes others."""

import concurrent.futures
import threading
from collections.abc import Callable, Hashable
from typing import Any


class BackgroundCalls:
    """Functions that mostly wait for the event loop, each on a thread of its own, until their results are taken."""

    def __init__(self) -> None:
        self._results: dict[Hashable, concurrent.futures.Future[Any]] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._results

    def start(self, name: Hashable, function: Callable[[], Any]) -> None:
        result = self._results[name] = concurrent.futures.Future()

        def run() -> None:
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, name="gymwire-background", daemon=True).start()

    def take(self, name: Hashable) -> list[Any]:
        """The function's result, or nothing while it runs. Raises what the function has raised."""
        return [self._results.pop(name).result()] if self._results[name].done() else []

    def have_ended(self, timeout_s: float = 0) -> bool:
        return not (self._results and concurrent.futures.wait(list(self._results.values()), timeout_s).not_done)
