"""What an episode is worth: the env's own reward, or the wrappers' for as long as the env has paid nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    """The totals of one whole episode of the env itself."""

    reward: float
    length: int
    # What the wrappers handed to the algorithm meanwhile.
    wrapped_reward: float
    # Whether this env has paid anything so far, in this episode or an earlier one.
    env_pays: bool = True
    # In a world with many.
    agent: str | None = None

    def differs(self) -> bool:
        return not math.isclose(self.reward, self.wrapped_reward, rel_tol=1e-6, abs_tol=1e-9)


@dataclass
class ScoreUnit:
    """The decision, for a whole run, on which of an episode's two totals is its score.

    A sparse env looks like one that pays nothing, until it first does. Then `restate` is called, and must turn the
    scores that were given so far into the env's own.
    """

    env_pays: bool = False
    # Whether the wrappers have ever changed a total.
    differs: bool = False
    # Whether any score so far was the wrappers' total.
    has_wrapped_scores: bool = False
    restate: Callable[[], None] = lambda: None

    def note(self, outcome: Outcome) -> None:
        self.env_pays = self.env_pays or outcome.env_pays
        self.differs = self.differs or outcome.differs()
        self.settle()

    def settle(self) -> None:
        if self.differs and self.env_pays and self.has_wrapped_scores:
            self.has_wrapped_scores = False
            self.restate()
        self.has_wrapped_scores = self.has_wrapped_scores or self.is_wrappers()

    def is_wrappers(self) -> bool:
        return self.differs and not self.env_pays

    def score(self, outcome: Outcome) -> float:
        return outcome.reward if self.env_pays else outcome.wrapped_reward

    def monitor_entry(self, outcome: Outcome, elapsed_s: float) -> dict[str, Any]:
        """`info["episode"]`, as SB3's Monitor writes it, with the wrappers' total where that is another."""
        self.note(outcome)
        entry = {"r": round(self.score(outcome), 6), "l": outcome.length, "t": round(elapsed_s, 6)}
        return entry | {"wrapped_r": round(outcome.wrapped_reward, 6)} if outcome.differs() else entry


def add_episode(info: dict[str, Any], entry: dict[str, Any]) -> None:
    """A Monitor of the user's may have written an entry already, with more keys."""
    theirs = info.get("episode")
    info["episode"] = theirs | entry if isinstance(theirs, dict) else entry
