"""The decisions that make up an action, packed into one space that SB3 can output."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ..errors import brief

# An integer range with more values than this is a continuous output, rounded.
MAX_STEPS = 256


class Slot(NamedTuple):
    """One decision: an index from a Discrete, or a flat array from a Box in [-1, 1]."""

    path: str
    space: spaces.Space
    # The indices are steps of a range, so one number can stand for them.
    ordered: bool = False
    # The space is the field's own, such as free text, and no policy can output it.
    free: bool = False


def choice_slots(path: str, count: int, ordered: bool = False) -> list[Slot]:
    return [Slot(path, spaces.Discrete(count), ordered)] if count > 1 else []


def dial_slot(path: str, size: int) -> Slot:
    return Slot(path, spaces.Box(-1, 1, (size,), np.float32))


def size_of(slot: Slot) -> int:
    """How many values a Discrete slot can take, or 0 for any other."""
    return int(slot.space.n) if isinstance(slot.space, spaces.Discrete) else 0


class Packing:
    """Slots as one `space`, a member of which `unpack` splits into one decision per slot."""

    space: spaces.Space
    unpack: Callable[[Any], list[Any]]

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._sizes = [size_of(slot) for slot in slots]
        if any(slot.free for slot in slots):
            if len(slots) == 1:
                self.space, self.unpack = slots[0].space, lambda action: [action]
            else:
                self.space, self.unpack = spaces.Tuple(slot.space for slot in slots), list
        elif all(
            size and not (slot.ordered and size > MAX_STEPS) for slot, size in zip(slots, self._sizes, strict=True)
        ):
            self._sizes = self._sizes or [1]
            self.space = spaces.MultiDiscrete(self._sizes) if len(slots) > 1 else spaces.Discrete(self._sizes[0])
            self.unpack = self._indices
        else:
            self._layout: list[tuple[slice, int, bool]] = []
            end = 0
            for slot, size in zip(slots, self._sizes, strict=True):
                start, end = end, end + (1 if slot.ordered else size or spaces.flatdim(slot.space))
                self._layout.append((slice(start, end), size, slot.ordered))
            self.space, self.unpack = spaces.Box(-1, 1, (end,), np.float32), self._from_box

    def _indices(self, action: Any) -> list[int]:
        indices = [action] if type(action) is int else np.ravel(action).tolist()
        if len(indices) != len(self._sizes):
            raise self._outside(action)
        for index, size in zip(indices, self._sizes, strict=True):
            if type(index) is not int or not 0 <= index < size:
                raise self._outside(action)
        return indices

    def _from_box(self, action: Any) -> list[Any]:
        values = np.asarray(action, np.float64).ravel()
        if values.shape != self.space.shape or np.isnan(values).any():
            raise self._outside(action)
        clipped = values.clip(-1, 1)
        decisions: list[Any] = []
        for places, size, ordered in self._layout:
            if ordered:
                decisions.append(min(int((clipped[places.start] + 1) / 2 * size), size - 1))
            else:
                decisions.append(int(values[places].argmax()) if size else clipped[places])
        return decisions

    def _outside(self, action: Any) -> ValueError:
        return ValueError(f"The action {brief(action)} is not in the action space {self.space}.")
