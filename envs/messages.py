"""The two kinds of message, each declared once as a pydantic model."""

import inspect
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from .errors import GymwireError, suggest

Frame = dict[str, Any]

# A frame may carry these beside its message. They are never part of what a policy sees.
OUTCOME_KEYS = frozenset({"reward", "terminated", "truncated", "info"})


class Message(BaseModel):
    """What an Observe and an Action have in common: a tag, and fields."""

    model_config = ConfigDict(protected_namespaces=())

    TAG_KEY: ClassVar[str]

    def to_frame(self) -> Frame:
        """The message as it travels: its tag and its fields, under their aliases."""
        return {self.TAG_KEY: getattr(self, self.TAG_KEY), **self.model_dump(mode="json", by_alias=True)}


class Observe(Message):
    """Something the outside tells the agent."""

    TAG_KEY: ClassVar[str] = "observe_type"
    observe_type: ClassVar[str]


class Action(Message):
    """Something the agent asks the outside to do."""

    TAG_KEY: ClassVar[str] = "action_type"
    action_type: ClassVar[str]


def tag_of(message_class: type[Message]) -> str:
    key = message_class.TAG_KEY
    tag = getattr(message_class, key, None)
    if not isinstance(tag, str):
        raise GymwireError(f'{message_class.__name__} has no tag. Declare one, as in {key}: ClassVar[str] = "my.tag".')
    return tag


def description_of(message_class: type[BaseModel]) -> str:
    """What its `description()` returns, or its docstring. Message has no such method, so a field may take the name."""
    describe = getattr(message_class, "description", None)
    return describe() if describe else inspect.cleandoc(message_class.__doc__ or "")


class Manager[M: Message]:
    """A catalogue of message classes by tag. An Env does not depend on it: it reads its own lists."""

    def __init__(self) -> None:
        self._classes: dict[str, Any] = {}

    def register[Class: type[Message]](self, message_class: Class) -> Class:
        """A class decorator. A later class replaces an earlier one with the same tag."""
        self._classes[tag_of(message_class)] = message_class
        return message_class

    def get(self, tag: str) -> type[M]:
        if tag not in self._classes:
            raise GymwireError(f"No message is registered as {tag!r}. {suggest(tag, self._classes)}")
        return self._classes[tag]


ObserveManager = Manager[Observe]()
ActionManager = Manager[Action]()
