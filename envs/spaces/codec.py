"""The interface that each kind of field implements."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from .slots import Slot

Entries = dict[str, np.ndarray]


class Codec:
    """One field, in both directions. The base class itself is a field that takes no part.

    Observed, a field fills `width` places of the vector, or has an `entry` of its own in a Dict.
    As an action, it is decided by its `slots`.
    """

    width = 0
    # Whether every value in those places lies in [-1, 1].
    scaled = True
    entry: spaces.Box | None = None
    slots: Sequence[Slot] = ()
    parts: Sequence[Codec] = ()
    # Why the field cannot be used in that direction, with the declaration that would fix it.
    unobservable: str | None = None
    unplayable: str | None = None

    def __init__(self, path: str, summary: str) -> None:
        self.path = path
        self.summary = summary

    def encode(self, value: Any, vector: np.ndarray, at: int, entries: Entries) -> None:
        """Write the value into `vector[at : at + width]`, which holds zeros, or into `entries[path]`."""

    def decode(self, decisions: Iterator[Any]) -> Any:
        """Take one decision per slot and return a valid value, or `...` to leave the field at its default."""
        return ...

    def identify(self, value: Any) -> Hashable:
        """Equal for two values exactly if the same decisions give them. Only for fields that are choices."""
        return value if self.slots else None

    def limits(self) -> list[float]:
        """The largest magnitude in each of its places of the vector."""
        own = self.width - sum(part.width for part in self.parts)
        limits = [1.0 if self.scaled else np.inf] * own
        for part in self.parts:
            limits += part.limits()
        return limits

    def walk(self) -> Iterator[Codec]:
        yield self
        for part in dict.fromkeys(self.parts):
            yield from part.walk()


class Marker:
    """An entry of `Annotated[...]` that says how a field is encoded."""

    def codec(self, path: str) -> Codec:
        raise NotImplementedError


@dataclass(frozen=True)
class Ignore(Marker):
    """The marker of a field that the policy does not see, or in an action, does not set."""

    def codec(self, path: str) -> Codec:
        return Codec(path, "ignored")


class Unsupported(Codec):
    """A field of a type that has no encoding."""

    def __init__(self, path: str, reason: str, fix: str) -> None:
        super().__init__(path, "not encodable")
        self.unobservable = self.unplayable = f"{reason}. {fix}"
