"""Running a run's wrappers around an episode whose observations are pushed in from outside."""

import re
from collections.abc import Callable
from typing import Any

import gymnasium
from greenlet import getcurrent, greenlet

from ..envs.recipe import EnvRecipe, apply_wrapper
from ..envs.spaces.schema import Schema
from .runs.saved.trust import RECORDERS


class WrappedEpisode(gymnasium.Env):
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

    def action_masks(self) -> Any:
        return self._mask

    def outer_mask(self) -> Any:
        return self._stack.get_wrapper_attr("action_masks")()

    def act(self, observation: Any, mask: Any) -> Any:
        self._mask = mask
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
