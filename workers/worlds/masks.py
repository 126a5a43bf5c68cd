"""Where a plain env gives its mask of legal actions, and keeping its wrappers to that."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import gymnasium

from ...envs.adapters.masks import MaskLayout
from ...envs.adapters.wrappers import layers
from ...envs.errors import GymwireError, IllegalAction, brief
from ...envs.signatures import signature


def mask_method(env: gymnasium.Env) -> Callable[[], Any] | None:
    """The env's `action_masks`, unless that is something else of the same name."""
    if env.has_wrapper_attr("action_masks") and callable(method := env.get_wrapper_attr("action_masks")):
        with contextlib.suppress(TypeError):
            signature(method).bind()
            return method
    return None


class MaskGuard:
    """A check of each action that reaches the layer which gives the mask, since a wrapper may repeat or change it."""

    def __init__(self, layer: gymnasium.Env) -> None:
        self._layout, self._method = MaskLayout(layer.action_space), mask_method(layer)
        self._reset, self._step = layer.reset, layer.step
        layer.reset, layer.step = self.reset, self.step
        self._observation, self._info = None, {}

    @staticmethod
    def install(wrapped: gymnasium.Env, bare: gymnasium.Env) -> None:
        """At the innermost layer that has the method, or else on the bare env. The outermost needs none."""
        candidates = list(itertools.takewhile(lambda layer: layer is not bare, layers(wrapped)))
        layer = next((layer for layer in (bare, *reversed(candidates)) if mask_method(layer)), bare)
        if layer is not wrapped:
            # A wrapper may make choices of a continuous action, and mask those.
            with contextlib.suppress(GymwireError):
                MaskGuard(layer)

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        self._observation, self._info = result = self._reset(*arguments, **keywords)
        return result

    def step(self, action: Any) -> Any:
        given = self._method() if self._method else (self._info or {}).get("action_mask")
        if given is not None and not self._layout.allows(given, action):
            raise IllegalAction(
                f"The action {brief(action)} is not legal for the observation {brief(self._observation)}. "
                "A wrapper that repeats or changes actions must keep to the mask."
            )
        self._observation, *_, self._info = result = self._step(action)
        return result
