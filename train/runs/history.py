"""Which process trained which steps of a run. Step counts alone cannot tell two copies that went their own ways."""

import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple


class Segment(NamedTuple):
    """The steps that one process trained: from `first_step` until the next segment's."""

    id: str
    first_step: int


@dataclass(frozen=True)
class History:
    """A run's segments, oldest first. Steps from before histories were recorded belong to none."""

    segments: tuple[Segment, ...] = ()

    @classmethod
    def of(cls, about: dict[str, Any]) -> "History":
        return cls(tuple(Segment(**segment) for segment in about.get("history", ())))

    def to_json(self) -> list[dict[str, Any]]:
        return [segment._asdict() for segment in self.segments]

    def branched_at(self, first_step: int) -> "History":
        """With a new segment, in place of whatever was trained from that step on."""
        kept = (segment for segment in self.segments if segment.first_step < first_step)
        return History((*kept, Segment(secrets.token_hex(8), first_step)))

    def segment_at(self, steps: int) -> Segment | None:
        """Two copies with the same segment at a step count have the same past up to it."""
        return next((segment for segment in reversed(self.segments) if segment.first_step <= steps), None)
