"""A person as the agent, typing actions."""

import contextlib
import json
import shlex
from typing import Any

import numpy as np
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from .adapters.adapter import ConnectedEnv, TypedAdapter
from .crowds.connected import ConnectedCrowd
from .crowds.crowd import Entry
from .env import Env, explain
from .errors import ConnectionFault, EpisodeRestarted, GymwireError, suggest
from .messages import Action
from .recipe import adapter_for
from .scrubbing import printable


def play(env: Env, seed: int | None = None) -> None:
    """Drive an Env by hand until the input ends. Each line is an action, as `[tag] field=value ...`."""
    with adapter_for(env) as adapter:
        drive(adapter, adapter.reset(seed=seed)[0])


@np.printoptions(threshold=100, edgeitems=1)
def drive(adapter: TypedAdapter, first: Any) -> None:
    """The same, for an env whose episode has begun with this observation."""
    print(adapter.schema.describe(), "\nType an action as [tag] field=value ... End with Ctrl-D.", sep="\n")
    try:
        if isinstance(adapter, ConnectedCrowd):
            _drive_crowd(adapter, first)
        elif isinstance(adapter, ConnectedEnv):
            _drive_one(adapter)
    except (EOFError, ConnectionFault) as error:
        if not isinstance(error.__cause__ or error, EOFError):
            raise
        print()


def _drive_one(env: ConnectedEnv) -> None:
    print(printable(repr(env.observe)))
    while True:
        try:
            _, reward, terminated, truncated, _ = env.step(_ask(env, env.action_masks() if env.schema.moves else None))
            print(printable(f"{env.observe!r}  reward={reward:g}"))
        except EpisodeRestarted:
            terminated, truncated = True, False
        if terminated or truncated:
            env.reset()
            print(printable(f"The episode {_ending(terminated)}. A new one: {env.observe!r}"))


def _drive_crowd(crowd: ConnectedCrowd, entries: list[Entry]) -> None:
    while True:
        actions = {}
        for entry, observe in zip(entries, crowd.observes, strict=True):
            print(printable(f"{entry.agent}: {observe!r}  reward={entry.reward:g}"))
            if entry.terminated or entry.truncated:
                print(printable(f"The episode of {entry.agent} {_ending(entry.terminated)}."))
            else:
                actions[entry.agent] = _ask(crowd, entry.info.get("action_mask"))
        entries = crowd.step(actions)[0] if crowd.has_agents() else crowd.reset()[0]


def _ending(terminated: bool) -> str:
    return "ended" if terminated else "ran out of time"


def _ask(session: TypedAdapter, mask: np.ndarray | None) -> Action:
    """Until a line is an action that may be sent."""
    moves = session.schema.moves
    if moves and mask is not None:
        print(printable(f"Legal: {moves.describe(mask)}"))
    while True:
        try:
            action = _typed_action(input("action> "), session.env.actions())
            if not moves or mask is None or moves.allows(mask, action):
                return action
            print(printable(f"{action!r} is not legal now."))
        except GymwireError as error:
            print(printable(str(error)))


def _typed_action(line: str, actions: dict[str, type[Action]]) -> Action:
    """Read `[tag] field=value ...`. The tag of an only action, and the name of an only field, may be left out."""
    tag, _, rest = line.strip().partition(" ")
    if tag not in actions:
        if len(actions) > 1:
            raise GymwireError(f"Start with an action's tag. {suggest(tag, actions)}")
        tag, rest = next(iter(actions)), line.strip()
    action_class = actions[tag]
    names = list(action_class.model_fields)
    try:
        if len(names) == 1 and not _names_a_field(rest, names[0], action_class.model_fields[names[0]]):
            texts = {names[0]: rest}
        else:
            texts = {name: text for name, _, text in (word.partition("=") for word in shlex.split(rest))}
        for name in texts.keys() - names:
            raise GymwireError(f"{action_class.__name__} has no field {name}. {suggest(name, names)}")
        fields = {name: _value(text, action_class.model_fields[name]) for name, text in texts.items()}
        return action_class.model_validate(fields, by_name=True)
    except ValidationError as error:
        raise GymwireError(explain(error)) from None
    except ValueError as error:
        raise GymwireError(f"Cannot read that line: {error}.") from None


def _names_a_field(text: str, name: str, field: FieldInfo) -> bool:
    """Text may hold an equals sign of its own, and a number cannot."""
    word, sign, _ = text.partition("=")
    return bool(sign) and (word == name or field.annotation in (int, float, bool))


def _value(text: str, field: FieldInfo) -> Any:
    """JSON where the text is JSON and the field is not a string."""
    if field.annotation is not str:
        with contextlib.suppress(ValueError):
            return json.loads(text)
    return text
