"""Making pydantic models whose fields have names that somebody else has chosen."""

import functools
import keyword
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, create_model

from .. import Action, Observe

# A frame has these keys beside its message's.
_ENVELOPE = {"observe_type", "action_type", "agent", "first", "reward", "terminated", "truncated", "done", "info"}


@functools.cache
def field_name(key: str) -> str:
    """The key itself, if a message can have a field of that name."""
    name = re.sub(r"\W", "_", key)
    if not name[:1].isalpha():
        return f"field_{name}"
    return f"{name}_" if name in _ENVELOPE or keyword.iskeyword(name) or hasattr(Action, name) else name


def observe_class(name: str, tag: str, fields: Mapping[str, tuple[Any, Any]]) -> type[Observe]:
    """`fields` has each key's annotation and default. In a frame, each value must stand under its `field_name`."""
    named: Any = {field_name(key): field for key, field in fields.items()}
    made = create_model(name, __base__=Observe, **named)
    made.observe_type = tag
    return made


def action_class(name: str, tag: str, fields: Mapping[str, tuple[Any, Any]]) -> type[Action]:
    """Dumped by alias, such an action has the keys as they were given."""
    made = aliased_model(name, fields, Action)
    made.action_type = tag
    return made


def aliased_model[M: BaseModel](name: str, fields: Mapping[str, tuple[Any, Any]], base: type[M]) -> type[M]:
    named: Any = {
        field_name(key): (Annotated[annotation, Field(alias=key)], default)
        for key, (annotation, default) in fields.items()
    }
    return create_model(name, __base__=base, **named)
