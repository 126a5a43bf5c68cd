"""Numbers, bools and choices."""

import enum
import math
from collections.abc import Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import GymwireError, ProtocolError, brief
from .codec import Codec, Entries
from .slots import Slot, choice_slots, dial_slot

FLOAT32_MAX = float(np.finfo(np.float32).max)


class Number(Codec):
    """A number, scaled to [-1, 1] if it has both bounds, and as it is otherwise."""

    width = 1

    def __init__(self, path: str, kind: type, rules: dict[str, Any]) -> None:
        self.kind = kind
        self.low = float(max(rules.get("ge", -math.inf), math.nextafter(rules.get("gt", -math.inf), math.inf)))
        self.high = float(min(rules.get("le", math.inf), math.nextafter(rules.get("lt", math.inf), -math.inf)))
        self.scaled = self.low >= -FLOAT32_MAX and self.high <= FLOAT32_MAX
        bounds = [f"{name}={rules[name]}" for name in ("ge", "gt", "le", "lt", "multiple_of") if name in rules]
        super().__init__(path, " ".join([kind.__name__, *bounds]))
        self.step = Fraction(str(rules.get("multiple_of", 1))) if kind is int or "multiple_of" in rules else None

        if not self.scaled:
            self.unplayable = "it has no bounds. Declare them, as in Field(ge=0, le=1)."
            low = self.low if self.low >= -FLOAT32_MAX else -np.inf
            high = self.high if self.high <= FLOAT32_MAX else np.inf
            self.slots = [Slot(path, spaces.Box(low, high, (1,), np.float64), free=True)]
        elif self.step:
            self.first, last = _multiples(self.step, rules)
            self.low, self.high = float(self.first * self.step), float(last * self.step)
            self.stride = max(1, (last - self.first) >> 60)
            self.slots = choice_slots(path, (last - self.first) // self.stride + 1, ordered=True)
        else:
            self.slots = [dial_slot(path, 1)]
        if self.low > self.high:
            raise GymwireError(f"{path} has no valid value: {self.summary}.")
        self.middle, self.half = ((self.low + self.high) / 2, (self.high - self.low) / 2) if self.scaled else (0, 1)

    def encode(self, value: Any, vector: np.ndarray, at: int, entries: Entries) -> None:
        if not -FLOAT32_MAX <= value <= FLOAT32_MAX:
            raise ProtocolError(f"{self.path} is {brief(value)}. A policy needs a finite number that fits a float32.")
        if not self.scaled:
            vector[at] = value
        elif self.half:
            place = (value - self.middle) / self.half
            vector[at] = place if -1 <= place <= 1 else math.copysign(1, place)

    def decode(self, decisions: Iterator[Any]) -> Any:
        if self.scaled and self.step:
            multiple = self.first + (int(next(decisions)) * self.stride if self.slots else 0)
            return multiple if self.step == 1 and self.kind is int else self.kind(multiple * self.step)
        value = min(max(self.middle + self.half * float(np.ravel(next(decisions))[0]), self.low), self.high)
        return (math.ceil if value < self.low + 1 else math.floor)(value) if self.kind is int else value

    def identify(self, value: Any) -> Hashable:
        # 3 * 0.1 is not 0.3.
        return (
            round(value / float(self.step), 6)
            if self.step and self.step != 1 and isinstance(value, float | int)
            else value
        )


def _multiples(step: Fraction, rules: dict[str, Any]) -> tuple[int, int]:
    """The first and last multiple of `step` within the bounds, counted in steps, without rounding errors."""
    bound = {
        name: Fraction(str(value)) / step
        for name, value in rules.items()
        if name in ("ge", "gt", "le", "lt") and math.isfinite(value)
    }
    firsts = [
        math.ceil(bound[name]) if name == "ge" else math.floor(bound[name]) + 1 for name in bound if name[0] == "g"
    ]
    lasts = [
        math.floor(bound[name]) if name == "le" else math.ceil(bound[name]) - 1 for name in bound if name[0] == "l"
    ]
    return max(firsts), min(lasts)


class Choice(Codec):
    """A Literal or an enum, one-hot."""

    def __init__(self, path: str, options: Sequence[Any]) -> None:
        plain = [option.value if isinstance(option, enum.Enum) else option for option in options]
        super().__init__(path, "one of " + ", ".join(map(repr, plain)))
        self.options = options
        # By value too, for models that set `use_enum_values`.
        self.places = {option: place for form in (plain, options) for place, option in enumerate(form)}
        self.width = len(options)
        self.slots = choice_slots(path, len(options))

    def encode(self, value: Any, vector: np.ndarray, at: int, entries: Entries) -> None:
        place = self.places.get(value)
        if place is None:
            raise ProtocolError(f"{self.path} is {brief(value)}, which is not {self.summary}.")
        vector[at + place] = 1

    def decode(self, decisions: Iterator[Any]) -> Any:
        return self.options[next(decisions) if self.slots else 0]

    def identify(self, value: Any) -> Hashable:
        return self.places.get(value)


class Flag(Choice):
    """A bool, as 0 or 1."""

    def __init__(self, path: str) -> None:
        super().__init__(path, (False, True))
        self.summary, self.width = "bool", 1

    def encode(self, value: Any, vector: np.ndarray, at: int, entries: Entries) -> None:
        vector[at] = value
