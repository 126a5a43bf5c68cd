"""Models, tuples, lists, and fields that hold one of several things."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, RootModel

from ..errors import ProtocolError, brief
from .codec import Codec, Entries
from .slots import MAX_STEPS, choice_slots, size_of


class Group(Codec):
    """Parts that lie side by side, after `lead` places of the group's own."""

    def __init__(self, path: str, summary: str, parts: Sequence[Codec], lead: int = 0) -> None:
        super().__init__(path, summary)
        self.parts = parts
        *self.offsets, self.width = itertools.accumulate((part.width for part in parts), initial=lead)
        self.slots = [slot for part in parts for slot in part.slots]


class Model(Group):
    """A pydantic model, with a part for each field."""

    def __init__(self, path: str, model: type[BaseModel], fields: dict[str, Codec]) -> None:
        super().__init__(path, "object", list(fields.values()))
        self.model = model
        self.fields = list(zip(fields, self.parts, self.offsets, strict=True))

    def encode(self, value: Any, vector: np.ndarray, at: int, entries: Entries) -> None:
        values = value.__dict__
        for name, part, offset in self.fields:
            part.encode(values[name], vector, at + offset, entries)

    def decode(self, decisions: Iterator[Any]) -> Any:
        values = {name: value for name, part, _ in self.fields if (value := part.decode(decisions)) is not ...}
        data = values["root"] if issubclass(self.model, RootModel) else values
        return self.model.model_validate(data, by_name=True, by_alias=False)

    def identify(self, value: Any) -> Hashable:
        return tuple(part.identify(getattr(value, name)) for name, part, _ in self.fields)


class Items(Group):
    """A tuple or a list. One that may be shorter than its parts starts with a flag for each part that is there."""

    def __init__(self, path: str, kind: type, parts: Sequence[Codec], shortest: int) -> None:
        self.kind, self.shortest = kind, shortest
        self.spare = len(parts) - shortest
        length = f"{shortest} to {len(parts)}" if self.spare else shortest
        super().__init__(path, f"{length} items", parts, lead=self.spare)
        self.slots = [*choice_slots(path, self.spare + 1, ordered=True), *self.slots]

    def encode(self, value: Any, vector: np.ndarray, at: int, entries: Entries) -> None:
        if self.spare:
            vector[at : at + max(len(value) - self.shortest, 0)] = 1
        for item, part, offset in zip(value, self.parts, self.offsets, strict=False):
            part.encode(item, vector, at + offset, entries)

    def decode(self, decisions: Iterator[Any]) -> Any:
        length = self.shortest + (next(decisions) if self.spare else 0)
        return self.kind([part.decode(decisions) for part in self.parts][:length])

    def identify(self, value: Any) -> Hashable:
        return len(value), *(part.identify(item) for part, item in zip(self.parts, value, strict=False))


class OneOf(Group):
    """One of several models, or an optional field: a one-hot of the part that is there, then all the parts.

    As an action, parts that each need at most one choice share a single one, which DQN can then make.
    """

    def __init__(self, path: str, parts: Sequence[Codec], optional: bool) -> None:
        super().__init__(path, "optional" if optional else "one of several", parts, lead=len(parts))
        self.optional = optional
        self.decoders: list[Callable[[Iterator[Any]], Any]] = [part.decode for part in parts]
        counts = [_options(part) for part in parts]
        if optional:
            self.decoders.append(lambda _: None)
            counts.append(1)
        self.merged = (
            [(which, index) for which, count in enumerate(counts) for index in range(count)] if all(counts) else []
        )
        self.choice = choice_slots(path, len(self.merged or counts))
        self.slots = self.choice if self.merged else [*self.choice, *self.slots]

    def place_of(self, value: Any) -> int:
        if len(self.parts) == 1:
            return 0
        models = [getattr(part, "model", None) for part in self.parts]
        for ancestor in type(value).__mro__:
            if ancestor in models:
                return models.index(ancestor)
        raise ProtocolError(f"{self.path} is {brief(value)}, which is none of its declared types.")

    def encode(self, value: Any, vector: np.ndarray, at: int, entries: Entries) -> None:
        if value is not None:
            place = self.place_of(value)
            vector[at + place] = 1
            self.parts[place].encode(value, vector, at + self.offsets[place], entries)

    def decode(self, decisions: Iterator[Any]) -> Any:
        which = next(decisions) if self.choice else 0
        if self.merged:
            which, index = self.merged[which]
            return self.decoders[which](iter([index]))
        shares = [list(itertools.islice(decisions, len(part.slots))) for part in self.parts]
        return self.decoders[which](iter(shares[which] if which < len(shares) else ()))

    def identify(self, value: Any) -> Hashable:
        if value is None:
            return None
        place = self.place_of(value)
        return place, self.parts[place].identify(value)


def _options(part: Codec) -> int:
    """How many values the part can take, if it is one short choice or a constant. Otherwise 0."""
    if not part.slots:
        return 1
    return size_of(part.slots[0]) if len(part.slots) == 1 and size_of(part.slots[0]) <= MAX_STEPS else 0
