"""The class that users extend: which messages travel, over which connection, and what they are worth."""

import functools
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from pydantic import ValidationError

from .connections.base import Connection, UnaskedFrame
from .errors import GymwireError, ProtocolError, brief, suggest
from .messages import OUTCOME_KEYS, Action, Frame, Message, Observe, tag_of


class Env:
    """An environment that lives behind a connection.

    Define `reward(self, observe, action)`, `terminated(self, observe)` or `truncated(self, observe)` to compute
    them here. Otherwise they are read from each frame. Override `reset` and `step` to speak another protocol.

    Where not every action is always legal, define `legal_actions(self, observe)`. It returns a list of Actions, or
    `{field: values}`. Define `safe_action(self)` for an Action to send last, whenever Gymwire lets go.

    Where the outside publishes its own messages, leave the two lists empty. Let `connect` set `self.published` to what
    it has learned, as JSON values, and define the class method `messages_from(published)`, which returns both lists.
    """

    REGISTER_OBSERVES: ClassVar[Sequence[type[Observe]]] = ()
    REGISTER_ACTIONS: ClassVar[Sequence[type[Action]]] = ()
    connection_class: ClassVar[type[Connection]]
    timeout_s: float = 30
    published: Any = None

    def __init__(self, connection_info: dict[str, Any] | None = None, **kwargs: Any) -> None:
        if not hasattr(self, "connection_class"):
            raise GymwireError(
                f"{type(self).__name__} has no connection. Declare one, as in connection_class = WebSocketConnection."
            )
        self.connection_info = connection_info
        self.kwargs = kwargs
        self.connection = self.connection_class(connection_info)
        self._observes = {} if lacks_messages(type(self)) else self.observes()
        self._connection_is_spent = False

    @classmethod
    def observes(cls) -> dict[str, type[Observe]]:
        return _by_tag(cls.REGISTER_OBSERVES, Observe, f"{cls.__name__}.REGISTER_OBSERVES")

    @classmethod
    def actions(cls) -> dict[str, type[Action]]:
        return _by_tag(cls.REGISTER_ACTIONS, Action, f"{cls.__name__}.REGISTER_ACTIONS")

    def description(self) -> str:
        """What the environment is. The class's docstring, unless overridden."""
        return inspect.cleandoc(type(self).__doc__ or "")

    async def connect(self) -> None:
        # A new object each time, so that nothing an old connection had buffered is taken for a reply.
        if self._connection_is_spent:
            self.connection = self.connection_class(self.connection_info)
        self._connection_is_spent = True
        await self.connection.connect()

    async def let_go(self) -> None:
        """The last words before `close`, however the connection's use has ended."""
        if safe_action := getattr(self, "safe_action", None):
            await self.step(safe_action())

    def close(self) -> None:
        self.connection.close()

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def reset(self, seed: int | None = None) -> Frame:
        """Start an episode and return its first frame."""
        return await self.exchange({"action_type": "env.reset", "seed": seed})

    async def step(self, action: Any) -> Frame:
        """Send one action and return the frame that answers it."""
        return await self.exchange(action.to_frame())

    async def exchange(self, request: Frame) -> Frame:
        """Send one frame and read one."""
        connection = self.connection
        if connection.unread:
            raise UnaskedFrame.on(connection, connection.unread[0])
        await connection.send(request)
        return await connection.read()

    def parse(self, frame: Frame) -> Observe:
        """The typed message in a frame."""
        tag = frame.get("observe_type") if isinstance(frame, dict) else None
        if not isinstance(tag, str):
            raise ProtocolError(f'A frame must be an object with an "observe_type", but this came: {brief(frame)}')
        observe_class = self._observes.get(tag)
        if observe_class is None:
            raise ProtocolError(
                f"{type(self).__name__}.REGISTER_OBSERVES has no observe_type {brief(tag)}. "
                + suggest(tag, self._observes)
            )
        if observe_class.model_config.get("extra") == "forbid":
            envelope = {"observe_type", "done", "agent", "first", *OUTCOME_KEYS} - observe_class.model_fields.keys()
            frame = {key: value for key, value in frame.items() if key not in envelope}
        try:
            return observe_class.model_validate(frame)
        except ValidationError as error:
            raise ProtocolError(f"A frame breaks its schema. {explain(error)}") from None


class MultiAgentEnv(Env):
    """A world with many agents behind one connection. They share the message types, and one policy.

    Each reply is `{"agents": [...]}`, with an ordinary frame for each agent that has news, which names it as `agent`.
    `reward`, `terminated`, `truncated` and `legal_actions` are asked about one agent's message at a time.
    """

    # The agents that the latest reply has asked for an action.
    asked: Sequence[str | int] = ()

    async def step(self, action: Mapping[str | int, Action]) -> Frame:
        """Send an action for each agent that was asked for one, and return the reply."""
        entries = [{"agent": agent, **message.to_frame()} for agent, message in action.items()]
        return await self.exchange({"action_type": "env.step", "agents": entries})

    async def let_go(self) -> None:
        if safe_action := getattr(self, "safe_action", None):
            await self.step({agent: safe_action() for agent in self.asked})


def explain(error: ValidationError) -> str:
    """Name the first few fields that failed validation."""
    return " ".join(
        f"{'.'.join(map(str, (error.title, *problem['loc'])))}: {problem['msg']} (got {brief(problem['input'])})."
        for problem in error.errors()[:5]
    )


def _by_tag[M: Message](classes: Sequence[type[M]], base: type[M], where: str) -> dict[str, type[M]]:
    if not isinstance(classes, list | tuple) or not classes:
        raise GymwireError(f"{where} must be a list of at least one {base.__name__} class.")
    found: dict[str, type[M]] = {}
    for message_class in classes:
        if not (isinstance(message_class, type) and issubclass(message_class, base)):
            raise GymwireError(f"{where} lists {message_class!r}, which is not a subclass of {base.__name__}.")
        tag = tag_of(message_class)
        if found.setdefault(tag, message_class) is not message_class:
            raise GymwireError(f"{where}: {found[tag].__name__} and {message_class.__name__} share the tag {tag!r}.")
    return found


def has_legal_actions(env_class: type[Env] | None) -> bool:
    return callable(getattr(env_class, "legal_actions", None))


def has_own(env_class: type[Env], method: str) -> bool:
    """Whether the class has overridden a method of ours."""
    return getattr(env_class, method) not in (getattr(Env, method), getattr(MultiAgentEnv, method))


def lacks_messages(env_class: type[Env] | None) -> bool:
    """Whether its messages are still to be learned from the outside."""
    return bool(env_class) and hasattr(env_class, "messages_from") and not env_class.REGISTER_OBSERVES


@functools.lru_cache(maxsize=64)
def with_messages(env_class: Any, published_json: str) -> type[Env]:
    """A subclass with the messages that the outside has published."""
    published = json.loads(published_json)
    observes, actions = env_class.messages_from(published)
    members = {"REGISTER_OBSERVES": observes, "REGISTER_ACTIONS": actions, "published": published}
    return type(env_class.__name__, (env_class,), members | {"__doc__": env_class.__doc__})
