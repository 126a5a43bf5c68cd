"""Keeping the best policy of a run, among scores that were all measured alike."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...envs.errors import GymwireError
from ...workers.worlds.scores import ScoreUnit
from ..scoring import Score
from .saved import archives

# Evaluates a stored policy on the run's terms. Gives None for one that does not load.
ScoreAgain = Callable[[Path], Score | None]

log = logging.getLogger(__name__)


class BestPolicy:
    """The policy in `best/`, and its score.

    `terms` has all the settings that a score depends on. A stored score on other terms is measured again.
    """

    def __init__(self, file: Path, terms: dict[str, Any], unit: ScoreUnit) -> None:
        self._file, self._terms, self._unit = file, terms, unit
        self._entry: dict[str, Any] | None = None
        if file.exists():
            try:
                self._entry = archives.read(file)
            except GymwireError as error:
                log.warning(f"{error}\nThe next evaluation replaces it.")

    def score(self) -> float | None:
        if not (self._entry and self._entry.get("terms") == self._terms):
            return None
        # While the env had paid nothing, its own score was 0.
        return 0.0 if self._entry["is_wrappers"] and self._unit.env_pays else self._entry["score"]

    def offer(self, score: Score, save: Callable[[dict[str, Any]], None], score_again: ScoreAgain) -> None:
        """`save(entries)` writes the policy that has the score, with these entries in its card."""
        if self._entry and self.score() is None:
            self._measure_again(score_again)
        new, best = self._describe(score), self.score()
        # Seeds that faults left unfinished are the long episodes, so a mean without them ranks below any with them.
        ours = (-new["unfinished"], 0.0 if score.is_wrappers and self._unit.env_pays else new["score"])
        if best is None or not self._entry or ours >= (-self._entry["unfinished"], best):
            save(new)
            self._entry = new

    def _measure_again(self, score_again: ScoreAgain) -> None:
        again = score_again(self._file)
        if again and again.mean is not None:
            self._entry = self._describe(again)
            archives.amend_card(self._file, self._entry)
            log.info(f"The best policy so far was scored on other terms. On this run's it scores {again}.")

    def _describe(self, score: Score) -> dict[str, Any]:
        return {
            "score": score.mean,
            "unfinished": len(score.unfinished),
            "is_wrappers": score.is_wrappers,
            "terms": self._terms,
        }
