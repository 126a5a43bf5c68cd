"""An evaluation that goes on while the worker takes other calls."""

import concurrent.futures
import threading
from collections.abc import Callable

from ...envs.errors import GymwireError
from .eval_episodes import EvalEpisode


class BackgroundEvaluation:
    """A worker's share of an evaluation, on a thread that waits for the event loop."""

    def __init__(self, play: Callable[[], list[EvalEpisode]]) -> None:
        self._play, self._is_cancelled = play, False
        self._future = concurrent.futures.Future[list[EvalEpisode]]()

    def start(self) -> None:
        threading.Thread(target=self._run, name="gymwire-evaluation", daemon=True).start()

    def has_ended(self, timeout_s: float = 0) -> bool:
        return bool(concurrent.futures.wait([self._future], timeout_s).done)

    def episodes(self) -> list[EvalEpisode]:
        """Once it has ended. Raises what the evaluation has raised."""
        return self._future.result(0)

    def cancel(self) -> None:
        self._is_cancelled = True

    def check(self) -> None:
        if self._is_cancelled:
            raise GymwireError("The evaluation was told to stop.")

    def _run(self) -> None:
        try:
            self._future.set_result(self._play())
        except BaseException as error:
            self._future.set_exception(error)
