"""An Env's messages as one observation space and one action space."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from pydantic import ValidationError

from ..env import Env, explain, has_legal_actions
from ..errors import GymwireError, ProtocolError, brief
from ..messages import OUTCOME_KEYS, Action, Message, Observe, description_of
from .codec import Codec, Entries
from .containers import Model, OneOf
from .declarations import model_codec
from .moves import moves_of
from .slots import Packing

VECTOR = "vector"


class Schema:
    """The encoding of an Env's messages. `moves` is the form that its actions take if it has `legal_actions`."""

    def __init__(
        self, observes: Mapping[str, type[Observe]], actions: Mapping[str, type[Action]], is_masked: bool = False
    ) -> None:
        self.observes = _codecs(observes, without=OUTCOME_KEYS)
        self.actions = _codecs(actions)
        self._observed = _one_of(self.observes)
        self._played = _one_of(self.actions)
        self.moves = moves_of(self.actions) if is_masked else None
        self._packing = self.moves.packing if self.moves else Packing(self._played.slots)
        # torch refuses dots in the names of a policy's inputs, and a name with a slash cannot be one that it reserves.
        self._entries = {
            codec.path: (codec.path.replace(".", "/"), codec.entry) for codec in self._observed.walk() if codec.entry
        }
        self.unobservable = [
            f"{codec.path} cannot be a policy's input: {codec.unobservable}"
            for codec in self._observed.walk()
            if codec.unobservable
        ]
        self.unplayable = [
            f"{codec.path} cannot be a policy's output: {codec.unplayable}"
            for codec in self._played.walk()
            if codec.unplayable
        ]
        self.problems = self.unobservable + self.unplayable

    def spaces(self) -> tuple[spaces.Space, spaces.Space]:
        """New observation and action spaces, since each env seeds its own."""
        limits = np.array(self._observed.limits() or [1.0], np.float32)
        observed: spaces.Space = spaces.Box(-limits, limits)
        if self._entries:
            vector = {VECTOR: observed} if self._observed.width else {}
            observed = spaces.Dict({**vector, **copy.deepcopy(dict(self._entries.values()))})
        return observed, copy.deepcopy(self._packing.space)

    def episode_encoder(self) -> Callable[[Observe], Any]:
        """A function from one episode's messages, in order, to observations."""
        observed, width = self._observed, max(self._observed.width, 1)

        def encode_only(observe: Observe) -> Any:
            vector, entries = np.zeros(width, np.float32), {}
            observed.encode(observe, vector, 0, entries)
            return self._with_entries(vector, entries) if self._entries else vector

        latest, latest_entries = np.zeros(width, np.float32), {}

        def encode_latest_of_each(observe: Observe) -> Any:
            assert isinstance(observed, OneOf)
            place = observed.place_of(observe)
            part, start = observed.parts[place], observed.offsets[place]
            latest[: len(observed.parts)] = latest[start : start + part.width] = 0
            for path in [path for path in latest_entries if path.startswith(f"{part.path}.")]:
                del latest_entries[path]
            observed.encode(observe, latest, 0, latest_entries)
            return self._with_entries(latest.copy(), latest_entries) if self._entries else latest.copy()

        return encode_only if len(self.observes) == 1 else encode_latest_of_each

    def decode(self, action: Any) -> Action:
        try:
            if self.moves:
                return self.moves.decode(action)
            return self._played.decode(iter(self._packing.unpack(action)))
        except ValidationError as error:
            advice = (
                self.unplayable[0] if self.unplayable else "State the rule as bounds or choices, not as a validator."
            )
            raise GymwireError(f"An action from the action space is not valid. {explain(error)} {advice}") from None

    def mask(self, env: Env, observe: Observe) -> np.ndarray:
        """Which members of the action space are legal in answer to a message, in sb3-contrib's layout."""
        return self.mask_of(env.legal_actions(observe), observe, type(env).__name__ + ".")  # pyright: ignore

    def mask_of(self, legal: Any, observe: Observe, owner: str = "") -> np.ndarray:
        """The same, from what `legal_actions` has returned."""
        assert self.moves
        mask = self.moves.mask(legal)
        # No field at all is what a search that found nothing gives.
        if self.moves.is_empty(mask) or (isinstance(legal, Mapping) and not legal):
            raise ProtocolError(
                f"{owner}legal_actions leaves no action for {brief(observe)}. "
                "End the episode there, or allow an action that passes."
            )
        return mask

    def fields(self) -> dict[str, dict[str, str]]:
        """Each message's tag and fields in order, with all that decides their encoding."""
        return {
            f"{side} {tag}": {codec.path.removeprefix(model.path): codec.summary for codec in list(model.walk())[1:]}
            for side, models in (("observe", self.observes), ("action", self.actions))
            for tag, model in models.items()
        }

    def describe(self) -> str:
        lines = []
        models = [*self.observes.values(), *self.actions.values()]
        for model, (title, fields) in zip(models, self.fields().items(), strict=True):
            about = description_of(model.model).partition("\n")[0]
            lines.append(f"{title} ({model.model.__name__}){about and ': '}{about}")
            lines += [f"  {path.lstrip('.')}: {summary}" for path, summary in fields.items()]
        return "\n".join(lines)

    def _with_entries(self, vector: np.ndarray, entries: Entries) -> Entries:
        observation = {VECTOR: vector} if self._observed.width else {}
        for path, (key, space) in self._entries.items():
            observation[key] = entries[path].copy() if path in entries else np.zeros(space.shape, space.dtype)
        return observation


@functools.lru_cache(maxsize=64)
def schema_of(env_class: type[Env]) -> Schema:
    return Schema(env_class.observes(), env_class.actions(), has_legal_actions(env_class))


def _codecs(classes: Mapping[str, type[Message]], without: Collection[str] = ()) -> dict[str, Model]:
    names = [message_class.__name__ for message_class in classes.values()]
    return {
        tag: model_codec(message_class, name if names.count(name) == 1 else f"{name}({tag})", without)
        for name, (tag, message_class) in zip(names, classes.items(), strict=True)
    }


def _one_of(models: dict[str, Model]) -> Codec:
    first, *others = models.values()
    return OneOf("The message", [first, *others], optional=False) if others else first
