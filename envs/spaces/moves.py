"""The actions of an Env that defines `legal_actions`, as choices that a policy can mask."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from pydantic import ValidationError

from ..errors import GymwireError, brief, suggest
from ..messages import Action
from .codec import Codec
from .containers import Model
from .slots import Packing, Slot, choice_slots, size_of

# Up to this many different actions are one choice, of which any set can be legal.
MAX_MOVES = 4096
# Beyond, each field is a choice of its own, among up to this many values.
MAX_VALUES = 65_536
_SHOWN = 20
_FLAGS = bool, np.bool_
_FORMS = "a list of Actions, or {field: values}"


class Options:
    """All the values that some codecs can decide on, numbered. Those that a validator refuses are left out."""

    def __init__(self, codecs: Sequence[Codec]) -> None:
        self.decisions: list[tuple[Codec, tuple[int, ...]]] = []
        self.places: dict[tuple[Codec, Hashable], int] = {}
        for codec in codecs:
            for decisions in itertools.product(*(range(size_of(slot)) for slot in codec.slots)):
                with contextlib.suppress(ValidationError):
                    key = codec, codec.identify(codec.decode(iter(decisions)))
                    if self.places.setdefault(key, len(self.decisions)) == len(self.decisions):
                        self.decisions.append((codec, decisions))

    def __len__(self) -> int:
        return len(self.decisions)

    def find(self, codec: Codec, value: Any) -> int | None:
        try:
            place = self.places[codec, codec.identify(value)]
        except KeyError, TypeError, AttributeError:
            return None
        # True equals 1, but a list of flags is a mask, and not the values 0 and 1.
        is_mistaken = isinstance(value, _FLAGS) and not isinstance(codec.decode(iter(self.decisions[place][1])), bool)
        return None if is_mistaken else place

    def place_of(self, codec: Codec, value: Any) -> int:
        if (place := self.find(codec, value)) is None:
            raise _impossible(codec, value)
        return place


class MoveList:
    """An action space that is one choice among all the actions there are."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models, self._moves = models, Options(list(models.values()))
        self.packing = Packing(choice_slots("The action", len(self._moves)))
        # By field, its values and the one that each move has. -1 for a move without that field.
        self._columns: dict[tuple[Model, str], tuple[Codec, Options, np.ndarray]] = {}

    def decode(self, action: Any) -> Action:
        model, decisions = self._moves.decisions[self.packing.unpack(action)[0]]
        return model.decode(iter(decisions))

    def mask(self, legal: Any) -> np.ndarray:
        """From what `legal_actions` returns."""
        mask = np.full(len(self._moves), isinstance(legal, Mapping))
        if not isinstance(legal, Mapping):
            mask[[self._place_of(action) for action in _listed(legal)]] = True
            return mask
        for name, values in legal.items():
            values = _listed(values)
            columns = [self._column(model, name) for model in _having(name, self._models.values())]
            places = [[options.find(field, value) for value in values] for field, options, _ in columns]
            for value, *found in zip(values, *places, strict=True):
                if all(place is None for place in found):
                    raise _impossible(columns[0][0], value)
            for (_, _, column), found in zip(columns, places, strict=True):
                mask &= np.isin(column, [-1, *(place for place in found if place is not None)])
        return mask

    def is_empty(self, mask: np.ndarray) -> bool:
        return not mask.any()

    def allows(self, mask: np.ndarray, action: Action) -> bool:
        return mask[self._place_of(action)]

    def describe(self, mask: np.ndarray) -> str:
        return _first_few(map(self.decode, np.flatnonzero(mask).tolist()), mask.sum())

    def _place_of(self, action: Any) -> int:
        return self._moves.place_of(_model_of(action, self._models), action)

    def _column(self, model: Model, name: str) -> tuple[Codec, Options, np.ndarray]:
        if (model, name) not in self._columns:
            at, field = next((at, part) for at, (each, part, _) in enumerate(model.fields) if each == name)
            options, keys = Options([field]), list[Any](self._moves.places)
            column = [options.places[field, identity[at]] if owner is model else -1 for owner, identity in keys]
            self._columns[model, name] = field, options, np.array(column)
        return self._columns[model, name]


class FieldChoices:
    """An action space with a choice for each field of one Action, which are masked each by itself."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models, (self._model,) = models, models.values()
        fields = ((name, part, Options([part])) for name, part, _ in self._model.fields if part.slots)
        self._fields = {name: (part, options) for name, part, options in fields}
        sizes = [len(options) for _, options in self._fields.values()]
        self.packing = Packing(
            [Slot(name, spaces.Discrete(size)) for name, size in zip(self._fields, sizes, strict=True)]
        )
        *self._starts, self._width = itertools.accumulate(sizes, initial=0)

    def decode(self, action: Any) -> Action:
        picks = zip(self._fields.values(), self.packing.unpack(action), strict=True)
        return self._model.decode(itertools.chain(*(options.decisions[index][1] for (_, options), index in picks)))

    def mask(self, legal: Any) -> np.ndarray:
        """From what `legal_actions` returns."""
        if not isinstance(legal, Mapping):
            return self._mask_of_actions(_listed(legal))
        mask = np.ones(self._width, bool)
        for name in legal:
            _having(name, [self._model])
        for start, (name, (field, options)) in zip(self._starts, self._fields.items(), strict=True):
            if name in legal:
                mask[start : start + len(options)] = False
                mask[[start + options.place_of(field, value) for value in _listed(legal[name])]] = True
        return mask

    def is_empty(self, mask: np.ndarray) -> bool:
        return not np.logical_or.reduceat(mask, self._starts).all()

    def allows(self, mask: np.ndarray, action: Action) -> bool:
        return bool(mask[list(self._places_of(action))].all())

    def describe(self, mask: np.ndarray) -> str:
        texts = []
        for (name, (field, options)), part in zip(self._fields.items(), np.split(mask, self._starts[1:]), strict=True):
            values = (field.decode(iter(options.decisions[at][1])) for at in np.flatnonzero(part))
            texts.append(f"{name}: {_first_few(values, part.sum())}")
        return "; ".join(texts)

    def _mask_of_actions(self, actions: list[Any]) -> np.ndarray:
        mask, distinct = np.zeros(self._width, bool), set(map(self._places_of, actions))
        mask[list(itertools.chain(*distinct))] = True
        if math.prod(np.add.reduceat(mask, self._starts, dtype=int).tolist()) != len(distinct):
            raise GymwireError(
                f"{self._model.path} has more than {MAX_MOVES:,} combinations, so each field is chosen by itself, and "
                "a mix of two of these legal_actions would be illegal. Return {field: values} that go together in "
                "any way, or number the moves in a single field."
            )
        return mask

    def _places_of(self, action: Any) -> tuple[int, ...]:
        _model_of(action, self._models)
        fields = zip(self._starts, self._fields.items(), strict=True)
        return tuple(
            start + options.place_of(field, getattr(action, name)) for start, (name, (field, options)) in fields
        )


def moves_of(models: Mapping[str, Model]) -> MoveList | FieldChoices:
    for slot in (slot for model in models.values() for slot in model.slots):
        if not size_of(slot):
            raise GymwireError(
                f"legal_actions needs actions that are made of choices, and {slot.path} is not one. "
                "Make it a Literal, an enum, a bool or a bounded int."
            )
    if (count := sum(map(_combinations, models.values()))) <= MAX_MOVES:
        return MoveList(models)
    first, *others = models.values()
    if others or max(map(_combinations, first.parts)) > MAX_VALUES:
        raise GymwireError(
            f"The actions have {count:,} combinations. legal_actions takes up to {MAX_MOVES:,}, or a single Action "
            f"whose fields each have up to {MAX_VALUES:,} values."
        )
    return FieldChoices(models)


def _combinations(codec: Codec) -> int:
    return math.prod(map(size_of, codec.slots))


def _impossible(codec: Codec, value: Any) -> GymwireError:
    return GymwireError(f"legal_actions gives {brief(value)}, which {codec.path} cannot be.")


def _first_few(values: Iterable[Any], count: int) -> str:
    more = f" and {count - _SHOWN:,} more" if count > _SHOWN else ""
    return ", ".join(map(repr, itertools.islice(values, _SHOWN))) + more


def _listed(values: Any) -> list[Any]:
    if isinstance(values, str | Action) or not isinstance(values, Iterable):
        raise GymwireError(f"legal_actions must return {_FORMS} with a list of values. It gave {brief(values)}.")
    return values.tolist() if isinstance(values, np.ndarray) else list(values)


def _model_of(action: Any, models: Mapping[str, Model]) -> Model:
    if model := models.get(getattr(action, "action_type", "")):
        return model
    raise GymwireError(f"legal_actions must return {_FORMS}, and {brief(action)} is none of REGISTER_ACTIONS.")


def _having(name: str, models: Iterable[Model]) -> list[Model]:
    fields = {model: [each for each, _, _ in model.fields] for model in models}
    if found := [model for model, names in fields.items() if name in names]:
        return found
    advice = suggest(name, itertools.chain(*fields.values()))
    raise GymwireError(f"legal_actions names {brief(name)}, which is no field of an action. {advice}")
