"""Using a trained policy in a program."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from ..envs.adapters.masks import MaskLayout
from ..envs.env import Env, explain, has_legal_actions
from ..envs.errors import GymwireError, IllegalAction, brief
from ..envs.imports import guarded_by
from ..envs.messages import Observe
from ..envs.recipe import EnvRecipe
from ..envs.spaces.schema import Schema, schema_of
from ..workers.acting.actor import Actor, ActorPlan, Weights
from ..workers.acting.probe import Probe
from ..workers.policies.probing import ActingStyle
from ..workers.policies.weight_source import WeightSource
from .runs.locating import policy_file
from .runs.project import enter_project
from .runs.saved import archives
from .runs.saved.card import recipe_of, with_secrets
from .runs.saved.compatibility import check_messages
from .runs.saved.rebuilding import Rebuilt, rebuild
from .runs.saved.trust import PolicyPartsOnly
from .wrapped_episode import WrappedEpisode


def load_policy(
    run: str | os.PathLike[str],
    which: str | int = "last",
    env: type[Env] | None = None,
    secrets: Mapping[str, Any] | None = None,
    trusted: bool = False,
) -> Policy:
    """The `last` or `best` policy of a run, or a checkpoint by its step count. `run` is a folder or a URL.

    `env` is the Env class, if it can no longer be imported under the run's `env.id`. `secrets` gives settings that
    were not stored, as in `{"env.wrappers.0.password": ...}`. Unless the run is `trusted`, it may name only
    algorithms, networks, optimisers, wrappers, spaces and Envs, and no code inside its own folder.
    """
    with contextlib.ExitStack() as stack:
        folder, file = policy_file(os.fspath(run), str(which), stack)
        stack.enter_context(guarded_by(None if trusted else PolicyPartsOnly(folder.path)))
        card = with_secrets(archives.read(file), secrets or {})
        recipe = recipe_of(card, env) if card["messages"] else None
        enter_project(recipe, card["project"], stack)
        if recipe:
            check_messages(card, recipe)
        return Policy(rebuild(file, card), recipe, card.get("has_stateful_mask", False))


class Policy:
    """A trained policy that always takes its most likely action.

    It follows one episode at a time, so give each thread its own.
    """

    def __init__(self, rebuilt: Rebuilt, recipe: EnvRecipe | None, has_stateful_mask: bool) -> None:
        self.model, self._fitted = rebuilt.model, rebuilt.fitted
        weights = WeightSource(self.model, ActingStyle(), rebuilt.recent, self._deploy).weights()
        self._actor.load(weights)
        self._actor.noise[:] = 0
        self._mask_layout = MaskLayout(self._fitted.env.action_space) if self._actor.plan.mask_width else None
        self._mask: Any = None
        typed = recipe and recipe.typed_class()
        self._schema = schema_of(typed) if typed else None
        can_ask = has_legal_actions(typed) and not has_stateful_mask
        self._env = recipe.unconnected_env() if recipe and can_ask else None
        self._wrapped = WrappedEpisode(recipe, self._schema) if self._schema and recipe and recipe.wrappers else None
        self.reset()

    def _deploy(self, plan: ActorPlan, weights: Weights, probe: Probe) -> bool:
        self._actor = Actor(plan, 1)
        return self._actor.agrees(weights, probe)

    def reset(self) -> None:
        """Call it before each new episode. It matters with several observe types, wrappers or a recurrent policy."""
        self._starts_episode = True
        if self._schema:
            self._encode = self._schema.episode_encoder()
        if self._wrapped:
            self._wrapped.restart(self._choose)

    def act(self, observe: Any, mask: Any = None) -> Any:
        """A typed Action for a typed Observe, or for a dict of its fields. For a plain env, its own action.

        A masked policy asks the Env's `legal_actions`. If that depends on the episode so far, give its result as
        `mask`. For an env without it, give the env's action mask.
        """
        if mask is not None and not self._mask_layout:
            raise GymwireError("This policy cannot keep to a mask. Train it with algo=maskable_ppo.")
        self._mask, schema = mask, self._schema
        if not schema:
            return self._choose(observe)
        observe = self._own(observe, schema)
        if schema.moves:
            self._mask = mask = self._legal_mask(schema, observe, mask)
        observation = self._encode(observe)
        action = schema.decode(self._wrapped.act(observation, mask) if self._wrapped else self._choose(observation))
        if self._wrapped and schema.moves and not schema.moves.allows(self._mask, action):
            raise IllegalAction(f"The wrappers chose {brief(action)}, which is not legal for {brief(observe)}.")
        return action

    def _legal_mask(self, schema: Schema, observe: Observe, legal: Any) -> np.ndarray:
        if legal is None and not self._env:
            raise GymwireError(
                "In training, the Env's legal_actions depended on more than the message, so this policy cannot ask it. "
                "Give the legal actions yourself, as in act(observe, [...])."
            )
        return schema.mask(self._env, observe) if self._env and legal is None else schema.mask_of(legal, observe)

    def _choose(self, observation: Any) -> Any:
        actor, layout = self._actor, self._mask_layout
        if layout and self._mask is None:
            raise GymwireError(
                "This policy needs to know the legal actions. Give the env's mask, as in act(observation, mask)."
            )
        # A wrapper may have a mask of its own.
        given = self._wrapped.outer_mask() if self._wrapped and layout else self._mask
        mask = layout.fit(given, observation) if layout else None
        actor.show(0, self._fitted.observation(observation), mask, self._starts_episode)
        actor.act((0,))
        self._starts_episode = False
        return self._fitted.action(actor.for_env(actor.actions[0]))

    @staticmethod
    def _own(observe: Any, schema: Schema) -> Observe:
        """The message as an instance of the Env's own class, which a program may have imported a second time."""
        first, *others = schema.observes
        is_plain = type(observe) is dict
        tag = observe.get("observe_type", "" if others else first) if is_plain else getattr(observe, "observe_type", "")
        codec = schema.observes.get(tag)
        if codec is None:
            names = " or ".join(codec.model.__name__ for codec in schema.observes.values())
            raise GymwireError(f"This policy acts on a {names}, not on {brief(observe)}.")
        own: Any = codec.model
        if is_plain:
            try:
                return own.model_validate(observe)
            except ValidationError as error:
                raise GymwireError(f"This policy cannot act on {brief(observe)}. {explain(error)}") from None
        return (
            observe
            if isinstance(observe, own)
            else own.model_validate(observe.model_dump(mode="json"), by_name=True, by_alias=False)
        )
