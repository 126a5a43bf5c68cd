"""Reading a JSON schema as the fields of a message."""

import functools
import operator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from .. import GymwireError
from .models import aliased_model

JsonSchema = dict[str, Any]
IGNORE = "ignore"
_BOUNDS = {
    "minimum": "ge",
    "maximum": "le",
    "exclusiveMinimum": "gt",
    "exclusiveMaximum": "lt",
    "multipleOf": "multiple_of",
}


class SchemaReader:
    """The reader of one side's schema. `setting` names the overrides that amend it.

    It adds a sentence to `problems` for each thing that a policy needs and the schema lacks.
    """

    def __init__(self, schema: JsonSchema, setting: str, is_played: bool, problems: list[str]) -> None:
        self._root, self._setting, self._is_played = schema, setting, is_played
        self._problems = problems

    def fields(self, amendments: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Each property's annotation and default. An amendment adds keywords to its schema, or is "ignore"."""
        # The schema of a model that contains itself is only a reference.
        reference = self._root.get("$ref", "#")
        return self._fields(self._resolve(reference), amendments, self._setting, (reference,))

    def _resolve(self, reference: str) -> JsonSchema:
        return functools.reduce(operator.getitem, reference.split("/")[1:], self._root)

    def _fields(self, schema: JsonSchema, amendments: Any, path: str, within: tuple[str, ...]) -> dict[str, Any]:
        properties, fields = schema["properties"], {}
        for key in amendments.keys() - properties.keys():
            raise GymwireError(f"{path}.{key} names no field. The schema has: {', '.join(properties)}.")
        for key, part in properties.items():
            amendment = amendments.get(key, {})
            if amendment != IGNORE:
                annotation = self._annotation(part, amendment, f"{path}.{key}", within)
                # No default, which would hide a field that arrives under another name.
                fields[key] = annotation, ...
            elif self._is_played and key in schema.get("required", ()):
                raise GymwireError(f"{path}.{key} is required, so it cannot be ignored. Fix it with .const=VALUE.")
        return fields

    def _annotation(self, schema: JsonSchema, amendment: Any, path: str, within: tuple[str, ...]) -> Any:
        if not isinstance(amendment, dict):
            raise GymwireError(f"{path} must be {IGNORE}, or hold keywords of a JSON schema, such as maximum.")
        if reference := schema.get("$ref"):
            if reference in within:
                return self._lacks(path, "contains itself", f"={IGNORE}")
            return self._annotation(self._resolve(reference), amendment, path, (*within, reference))
        if "properties" in schema:
            name = schema.get("title", "Part")
            return aliased_model(name, self._fields(schema, amendment, path, within), BaseModel)
        if not (schema.get("anyOf") or schema.get("oneOf")):
            _check_keywords(amendment, path)
        amended = schema | amendment
        if "const" in amended or "enum" in amended:
            return Literal[tuple([amended["const"]] if "const" in amended else amended["enum"])]  # pyright: ignore
        if options := schema.get("anyOf") or schema.get("oneOf"):
            parts = [
                self._annotation(option, {} if option.get("type") == "null" else amendment, path, within)
                for option in options
            ]
            return functools.reduce(operator.or_, parts)
        match amended.get("type"):
            case "null":
                return type(None)
            case "boolean":
                return bool
            case "integer" | "number":
                return self._number(amended, path)
            case "string":
                return (
                    self._lacks(path, "is free text, which no policy can write", ".enum=[A,B]")
                    if self._is_played
                    else str
                )
            case "object" if "properties" in amendment:
                return self._annotation({"properties": amendment["properties"]}, {}, f"{path}.properties", within)
            case "array":
                return self._list(schema, amendment, path, within)
        form = ".properties.KEY.type=number for each key" if amended.get("type") else ".type=number or another type"
        advice = f"={IGNORE}, or {path}{form}"
        return self._lacks(path, "has no fixed layout", advice)

    def _number(self, schema: JsonSchema, path: str) -> Any:
        bounds: Any = {name: schema[keyword] for keyword, name in _BOUNDS.items() if keyword in schema}
        for keyword, names in (("minimum", {"ge", "gt"}), ("maximum", {"le", "lt"})):
            if self._is_played and not names & bounds.keys():
                self._lacks(path, f"has no {keyword}", f".{keyword}=NUMBER")
        kind = int if schema["type"] == "integer" else float
        return Annotated[kind, Field(**bounds)]

    def _list(self, schema: JsonSchema, amendment: JsonSchema, path: str, within: tuple[str, ...]) -> Any:
        of_items = amendment.get("items", {})
        if places := schema.get("prefixItems"):
            parts = [self._annotation(each, of_items, f"{path}.items", within) for each in places]
            return tuple[*parts]  # pyright: ignore
        item = self._annotation(schema.get("items", {}), of_items, f"{path}.items", within)
        lengths = schema | amendment
        if "maxItems" not in lengths:
            return self._lacks(
                path, "has no greatest length", ".maxItems=NUMBER, and minItems too if the length is fixed"
            )
        return Annotated[list[item], Field(min_length=lengths.get("minItems", 0), max_length=lengths["maxItems"])]

    def _lacks(self, path: str, problem: str, override: str) -> Any:
        side, _, field = path.removeprefix("env.kwargs.").partition(".")
        self._problems.append(f"In the published schema, the {side}'s {field} {problem}. Set {path}{override}.")
        return Any


def _check_keywords(amendment: JsonSchema, path: str) -> None:
    numeric = [*_BOUNDS, "minItems", "maxItems"]
    known = {**dict.fromkeys(numeric, (int | float, "a number")), "enum": (list, "a list"), "type": (str, "a name")}
    known |= {"properties": (dict, "a schema for each key")}
    for keyword, value in amendment.items():
        if keyword not in (*known, "const", "items"):
            raise GymwireError(f"{path}.{keyword} is no keyword. These are: {', '.join(known)}, const, items.")
        if keyword in known and not isinstance(value, known[keyword][0]):
            raise GymwireError(f"{path}.{keyword} must be {known[keyword][1]}, not {value!r}.")
