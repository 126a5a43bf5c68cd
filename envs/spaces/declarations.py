"""Reading a pydantic model's annotations into codecs."""

import enum
import types
import typing
from collections import abc
from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from annotated_types import GroupedMetadata
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ..messages import Observe
from .codec import Codec, Ignore, Marker, Unsupported
from .containers import Items, Model, OneOf
from .scalars import Choice, Flag, Number
from .text import Text

MAX_LIST_VALUES = 1_000_000
_RULES = ("ge", "gt", "le", "lt", "multiple_of", "min_length", "max_length")

Enclosing = tuple[type[BaseModel], ...]


def model_codec(model: type[BaseModel], path: str, without: Collection[str] = (), within: Enclosing = ()) -> Model:
    if not model.__pydantic_complete__:
        model.model_rebuild()
    fields, within = {}, (*within, model)
    for name, field in model.model_fields.items():
        if (field.alias or name) not in without:
            annotation = field.annotation
            # pydantic does not validate defaults, so `x: float = None` is None when its key is absent.
            if field.default is None and annotation is not Any and issubclass(within[0], Observe):
                annotation = typing.cast(Any, Union)[annotation, None]
            codec = fields[name] = _codec(annotation, field.metadata, f"{path}.{name}", within)
            if type(codec) is Codec and field.is_required():
                codec.unplayable = "it is ignored, but has no default. Give it one."
    return Model(path, model, fields)


def _codec(annotation: Any, metadata: Iterable[Any], path: str, within: Enclosing) -> Codec:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _codec(arguments[0], [*arguments[1:], *metadata], path, within)
    if alias := getattr(annotation, "__supertype__", None) or getattr(annotation, "__value__", None):
        return _codec(alias, metadata, path, within)

    metadata = list(_flatten(metadata))
    marker = next((item for item in reversed(metadata) if isinstance(item, Marker)), None)
    rules = {name: value for item in metadata for name in _RULES if (value := getattr(item, name, None)) is not None}
    is_union = origin in (Union, types.UnionType)
    if marker and (isinstance(marker, Ignore) or not (is_union and type(None) in arguments)):
        return marker.codec(path)
    if is_union:
        return _union(arguments, metadata, path, within)
    if origin is Literal:
        return Choice(path, arguments)
    if (origin or annotation) in (list, tuple, abc.Sequence) and arguments:
        return _items(tuple if origin is tuple else list, arguments, rules, path, within)
    if isinstance(annotation, type) and issubclass(annotation, tuple) and hasattr(annotation, "_fields"):
        hints = tuple(typing.get_type_hints(annotation, include_extras=True).values())
        return _items(tuple, hints, rules, path, within) if hints else _unknown(annotation, path)
    if annotation is bool:
        return Flag(path)
    if annotation in (int, float):
        return Number(path, annotation, rules)
    if annotation is str:
        return Text().codec(path, rules)
    if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        return Choice(path, list(annotation))
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        if annotation in within:
            return Unsupported(path, f"{annotation.__name__} contains itself", "Declare a model of fixed depth.")
        return model_codec(annotation, path, within=within)
    return _unknown(annotation, path)


def _unknown(annotation: Any, path: str) -> Codec:
    name = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    return Unsupported(
        path,
        f"its type {name} has no fixed layout",
        "Declare it as a nested model or an Array, or annotate it with Encoder(function, size) or Ignore().",
    )


def _flatten(metadata: Iterable[Any]) -> Iterator[Any]:
    for item in metadata:
        if isinstance(item, FieldInfo):
            yield from _flatten(item.metadata)
        elif isinstance(item, GroupedMetadata):
            yield from _flatten(item)
        else:
            yield Ignore() if item is Ignore else item


def _union(arguments: tuple[Any, ...], metadata: list[Any], path: str, within: Enclosing) -> Codec:
    members = [member for member in arguments if member is not type(None)]
    optional = len(members) < len(arguments)
    if len(members) > 1 and any(isinstance(item, Marker) for item in metadata):
        members = [Any]
    elif set(members) == {int, float}:
        members = [float]
    elif all(get_origin(member) is Literal for member in members):
        members = [typing.cast(Any, Literal)[tuple(option for member in members for option in get_args(member))]]

    if len(members) == 1:
        codec = _codec(members[0], metadata, f"{path}?" if optional else path, within)
        return OneOf(path, [codec], optional) if optional else codec
    parts = [_codec(member, (), f"{path}({getattr(member, '__name__', member)})", within) for member in members]
    if all(isinstance(part, Model) for part in parts):
        return OneOf(path, parts, optional)
    return _unknown(" | ".join(getattr(member, "__name__", str(member)) for member in members), path)


def _items(kind: type, arguments: tuple[Any, ...], rules: dict[str, Any], path: str, within: Enclosing) -> Codec:
    def item(annotation: Any, index: int | str) -> Codec:
        return _codec(annotation, (), f"{path}[{index}]", within)

    if kind is tuple and arguments[-1] is not ...:
        return Items(path, kind, [item(each, index) for index, each in enumerate(arguments)], len(arguments))
    longest = rules.get("max_length")
    if longest is None:
        return Unsupported(path, "it has no greatest length", "Declare one, as in Field(max_length=10).")
    each = item(arguments[0], "")
    if longest * max(each.width, 1) > MAX_LIST_VALUES:
        return Unsupported(path, f"it can hold over {MAX_LIST_VALUES:,} values", "Lower max_length, or use an Array.")
    # Items share one codec, unless each needs a Dict entry under a name of its own.
    has_entries = any(codec.entry for codec in each.walk())
    parts = [item(arguments[0], index) for index in range(longest)] if has_entries else [each] * longest
    return Items(path, kind, parts, rules.get("min_length", 0))
