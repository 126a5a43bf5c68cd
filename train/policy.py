"""Using a trained policy in a program."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import torch
from greenlet import getcurrent, greenlet
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ..envs.adapters.fitting import Fitted
from ..envs.env import Env
from ..envs.errors import GymwireError, brief
from ..envs.imports import guarded_by
from ..envs.messages import Observe
from ..envs.recipe import EnvRecipe, apply_wrapper
from ..envs.spaces.schema import Schema, schema_of
from ..envs.spaces.storage import load_space
from ..workers.acting.actor import Actor, ActorPlan, Probe, Weights
from ..workers.batches import allocate, setter
from ..workers.policies.weight_source import RecentObservations, WeightSource
from ..workers.randomness import seeded_globally
from .config.algorithm import Algorithm, SpacesOnlyEnv
from .learners.build import build_model, is_built_in
from .runs.locating import policy_file
from .runs.project import enter_project
from .runs.saved import archives
from .runs.saved.card import layout_of, recipe_of, with_secrets
from .runs.saved.compatibility import check_messages
from .runs.saved.trust import RECORDERS, PolicyPartsOnly

# A policy that will not train needs none of these, so the code that they name is never run.
_FOR_TRAINING = ("learning_rate", "clip_range", "clip_range_vf", "action_noise")
_FOR_BUFFERS = ("replay_buffer_class", "replay_buffer_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs")


def load_policy(
    run: str | os.PathLike[str],
    which: str | int = "last",
    env: type[Env] | None = None,
    secrets: Mapping[str, Any] | None = None,
    trusted: bool = False,
) -> "Policy":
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
        return Policy(rebuild(file, card), recipe)


class Rebuilt(NamedTuple):
    """A stored policy as an SB3 model, with the fitting of its spaces and observations to check its actors on."""

    model: Any
    fitted: Fitted
    sample: RecentObservations


def rebuild(file: Path, card: dict[str, Any]) -> Rebuilt:
    """Built from its card and its seed, given its data, and checked."""
    section = {
        key: value
        for key, value in card["algo"].items()
        if key not in _FOR_BUFFERS and not (key in _FOR_TRAINING and isinstance(value, dict))
    }
    algorithm, fitted = Algorithm(section), Fitted(SpacesOnlyEnv(*map(load_space, card["spaces"])), layout_of(card))
    shell = SpacesOnlyEnv(fitted.observation_space, fitted.action_space).vectorised()
    # It will not train, so it needs no buffer worth the name.
    small = {"buffer_size": 1, "train_freq": 1, "optimize_memory_usage": False}
    changes = small if issubclass(algorithm.cls, OffPolicyAlgorithm) else {}
    threads, seed = torch.get_num_threads(), archives.seed_of(file)
    with seeded_globally(seed), warnings.catch_warnings(action="ignore"):
        model = build_model(algorithm, shell, card["normalize"], None, "cpu", **changes)
    model.seed = seed
    torch.set_num_threads(threads)
    observations, _ = archives.load_policy(file, model)
    if observations is None:
        shell.observation_space.seed(0)
        observations = allocate(shell.observation_space, 1)
        setter(observations)(0, shell.observation_space.sample())
    return Rebuilt(model, fitted, RecentObservations(observations))


class Policy:
    """Always takes its most likely action. It follows one episode at a time, so give each thread its own."""

    def __init__(self, rebuilt: Rebuilt, recipe: EnvRecipe | None) -> None:
        self.model, self._fitted = rebuilt.model, rebuilt.fitted
        weights = WeightSource(self.model, 1, is_built_in(self.model), rebuilt.sample, self._deploy).weights()
        self._actor.load(weights)
        self._show = setter(self._actor.observations)
        typed = recipe and recipe.typed_class()
        self._schema = schema_of(typed) if typed else None
        self._wrapped = None
        if self._schema and recipe and recipe.wrappers:
            self._wrapped = _WrappedEpisode(recipe, self._schema)
        self.reset()

    def _deploy(self, plan: ActorPlan, weights: Weights, probe: Probe) -> bool:
        self._actor = Actor(plan, 1)
        return self._actor.agrees(weights, probe)

    def reset(self) -> None:
        """Call it before each new episode. It matters with several observe types, wrappers or a recurrent policy."""
        self._actor.starts[0], self._actor.noise[0] = True, 0
        if self._schema:
            self._encode = self._schema.episode_encoder()
        if self._wrapped:
            self._wrapped.restart(self._choose)

    def act(self, observe: Any) -> Any:
        """A typed Action for a typed Observe. For a plain Gymnasium env, an action for an observation."""
        if not self._schema:
            return self._choose(observe)
        observation = self._encode(self._own(observe, self._schema))
        return self._schema.decode(self._wrapped.act(observation) if self._wrapped else self._choose(observation))

    def _choose(self, observation: Any) -> Any:
        actor = self._actor
        self._show(0, self._fitted.observation(observation))
        actor.act((0,))
        return self._fitted.action(actor.for_env(actor.actions[0]))

    @staticmethod
    def _own(observe: Any, schema: Schema) -> Observe:
        """The message as an instance of the Env's own class, which a program may have imported a second time."""
        codec = schema.observes.get(getattr(observe, "observe_type", ""))
        if codec is None:
            names = " or ".join(codec.model.__name__ for codec in schema.observes.values())
            raise GymwireError(f"This policy acts on a {names}, not on {brief(observe)}.")
        own: Any = codec.model
        return (
            observe
            if isinstance(observe, own)
            else own.model_validate(observe.model_dump(mode="json"), by_name=True, by_alias=False)
        )


class _WrappedEpisode(gymnasium.Env):
    """The training's wrappers, driven from the inside.

    Wrappers pull: they call `step` and wait for an observation. Here observations are pushed. So the episode runs
    in a greenlet, and this innermost env hands each action to the caller and sleeps until the next observation.
    """

    def __init__(self, recipe: EnvRecipe, schema: Schema) -> None:
        self.observation_space, self.action_space = schema.spaces()
        limit = recipe.max_episode_steps
        self._stack = gymnasium.wrappers.TimeLimit(self, limit) if limit else self
        for wrapper in recipe.wrappers:
            path = wrapper.get("_target_") if isinstance(wrapper, dict) else wrapper
            if re.split("[.:]", str(path))[-1] not in RECORDERS:
                self._stack = apply_wrapper(wrapper, self._stack)

    def restart(self, choose: Callable[[Any], Any]) -> None:
        self._choose = choose
        self._episode: greenlet | None = None

    def act(self, observation: Any) -> Any:
        self._episode = self._episode or greenlet(self._run)
        self._episode.parent = getcurrent()
        return self._episode.switch(observation)

    def _run(self, first: Any) -> None:
        self._first = first
        observation, _ = self._stack.reset()
        while True:
            observation = self._stack.step(self._choose(observation))[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        return self._first, {}

    def step(self, action: Any) -> Any:
        caller: Any = getcurrent().parent
        return caller.switch(action), 0.0, False, False, {}
