"""Where a job's time goes."""

import contextlib
import time
from collections.abc import Iterator, Mapping

PARTS = ("waiting", "envs", "inference", "updates", "evaluation", "checkpoints")


class Stopwatch:
    """The seconds of a run, in `total` and by part. `earlier` has those from before a resume."""

    def __init__(self, earlier: Mapping[str, float]) -> None:
        self._seconds = dict.fromkeys(("total", *PARTS), 0.0) | dict(earlier)
        self._started: dict[str, float] = {}

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Only what happens within `timing("total")` counts, so that the parts add up."""
        if part != "total" and "total" not in self._started:
            yield
            return
        self._started[part] = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[part] += time.perf_counter() - self._started.pop(part)

    def add(self, seconds: Mapping[str, float]) -> None:
        for part, more in seconds.items():
            self._seconds[part] += more

    def so_far(self) -> dict[str, float]:
        now = time.perf_counter()
        return {part: seconds + (now - self._started.get(part, now)) for part, seconds in self._seconds.items()}

    def summary(self) -> dict[str, float]:
        seconds = self.so_far()
        other = max(seconds["total"] - sum(seconds[part] for part in PARTS), 0)
        return {part: round(value, 3) for part, value in (seconds | {"other": other}).items()}
