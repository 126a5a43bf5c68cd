"""Using a trained policy in a program."""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import torch
from greenlet import getcurrent, greenlet
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ..envs.env import Env
from ..envs.errors import GymwireError, brief
from ..envs.messages import Observe
from ..envs.recipe import EnvRecipe
from ..envs.spaces.fitting import Fitted, fit
from ..envs.spaces.schema import Schema, schema_of
from ..envs.spaces.storage import load_space
from ..workers.actors import Actor
from ..workers.batches import setter
from ..workers.heads import Publisher
from .config.algorithm import Algorithm, Shell
from .learners.build import build_model
from .learners.feed import Fed
from .runs import archives
from .runs.card import check_messages, enter_project, recipe_of, with_secrets
from .runs.locating import policy_file


def load_policy(
    run: str | os.PathLike[str],
    which: str | int = "last",
    env: type[Env] | None = None,
    secrets: Mapping[str, Any] | None = None,
) -> "Policy":
    """The `last` or `best` policy of a run, or a checkpoint by its step count. `run` is a folder or a URL.

    `env` is the Env class, if it can no longer be imported under the run's `env.id`. `secrets` gives settings that
    were not stored, as in `{"env.wrappers.0.password": ...}`.
    """
    with contextlib.ExitStack() as stack:
        _, file = policy_file(os.fspath(run), str(which), stack)
        card = with_secrets(archives.read(file), secrets or {})
        recipe = recipe_of(card, env) if card["messages"] else None
        enter_project(recipe, card["project"], stack)
        if recipe:
            check_messages(card, recipe)
        return Policy(*rebuild(file, card), recipe, card)


def rebuild(file: Path, card: dict[str, Any]) -> tuple[Any, bool]:
    """The SB3 model, built from its card and given its weights, and whether its algorithm is a built-in one."""
    algorithm, env = Algorithm(card["algo"]), fit(Shell(*map(load_space, card["spaces"])))
    shell = Shell(env.observation_space, env.action_space).vectorised()
    # It will not train, so it needs no buffer worth the name.
    changes: dict[str, Any] = dict.fromkeys(("replay_buffer_class", "replay_buffer_kwargs"))
    changes |= {"buffer_size": 1, "train_freq": 1, "optimize_memory_usage": False}
    threads = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        is_off_policy = issubclass(algorithm.cls, OffPolicyAlgorithm)
        model = build_model(algorithm, shell, card["normalize"], None, "cpu", **(changes if is_off_policy else {}))
    torch.set_num_threads(threads)
    archives.load_weights(file, model)
    return model, isinstance(model, Fed)


class Policy:
    """Always takes its most likely action. It follows one episode at a time, so give each thread its own."""

    def __init__(self, model: Any, built_in: bool, recipe: EnvRecipe | None, card: dict[str, Any]) -> None:
        self.model = model
        publisher = Publisher(model, 1, built_in)
        self._actor = Actor(publisher.plan, 1)
        self._actor.load(publisher.weights())
        self._show = setter(self._actor.observations)
        self._fitted = Fitted(Shell(*map(load_space, card["spaces"])))
        typed = recipe and recipe.typed_class()
        self._schema = schema_of(typed) if typed else None
        self._wrapped = None
        if self._schema and recipe and recipe.wrappers:
            self._wrapped = _WrappedEpisode(recipe, self._schema)
        self.reset()

    def reset(self) -> None:
        """Call it before each new episode. It matters with several observe types, wrappers or a recurrent policy."""
        self._actor.starts[0] = True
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
        self._stack = recipe.wrap(gymnasium.wrappers.TimeLimit(self, limit) if limit else self)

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
