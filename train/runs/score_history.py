"""A run's scores so far, and the unit that they are in."""

from collections.abc import Callable
from typing import Any

from ...workers.worlds.scores import ScoreUnit
from ..scoring import Score


class ScoreHistory:
    """The evaluations of a run. `state` is a checkpoint's, and empty for a new run.

    When the env turns out to pay after all, the scores so far were the wrappers'. `restate` is then called with what
    the env's own were: 0, or None where that is not known.
    """

    def __init__(self, state: dict[str, Any], env_pays: bool, restate: Callable[[float | None], None]) -> None:
        # Pairs of a step count and a mean score.
        self.evaluations: list[list[float]] = state.get("evaluations", [])
        self.evaluated_at: int = state.get("evaluated_at", 0)
        # Format 1 measured outside the wrappers, so what the env itself paid is not known for its episodes.
        self._began_in_format_1: bool = state.get("began_in_format_1", bool(state) and "unit" not in state)
        unit = state.get("unit", {"has_wrapped_scores": self._began_in_format_1})
        self.unit, self._restate_elsewhere = ScoreUnit(env_pays, **unit, restate=self._restate), restate

    def add(self, steps: int, score: Score) -> None:
        self.evaluated_at = steps
        if score.mean is not None:
            self.evaluations = [*(entry for entry in self.evaluations if entry[0] != steps), [steps, score.mean]]

    def state(self) -> dict[str, Any]:
        return {
            "evaluations": self.evaluations,
            "evaluated_at": self.evaluated_at,
            "unit": {"differs": self.unit.differs, "has_wrapped_scores": self.unit.has_wrapped_scores},
            "began_in_format_1": self._began_in_format_1,
        }

    def _restate(self) -> None:
        own = None if self._began_in_format_1 else 0.0
        self.evaluations = [] if own is None else [[steps, own] for steps, _ in self.evaluations]
        self._restate_elsewhere(own)
