"""Which process trained which steps of a run. Step counts alone cannot tell two copies that went their own ways."""

import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple


class Stretch(NamedTuple):
    """The steps that one process trained: from `first_step` until the next stretch's."""

    id: str
    first_step: int


@dataclass(frozen=True)
class History:
    """A run's stretches, oldest first. Steps from before histories were recorded belong to none."""

    stretches: tuple[Stretch, ...] = ()

    @classmethod
    def of(cls, about: dict[str, Any]) -> History:
        return cls(tuple(Stretch(**stretch) for stretch in about.get("history", ())))

    def to_json(self) -> list[dict[str, Any]]:
        return [stretch._asdict() for stretch in self.stretches]

    def branched_at(self, first_step: int) -> History:
        """With a new stretch, in place of whatever was trained from that step on."""
        kept = (stretch for stretch in self.stretches if stretch.first_step < first_step)
        return History((*kept, Stretch(secrets.token_hex(8), first_step)))

    def stretch_at(self, steps: int) -> Stretch | None:
        """Two copies with the same stretch at a step count have the same past up to it."""
        return next((stretch for stretch in reversed(self.stretches) if stretch.first_step <= steps), None)
