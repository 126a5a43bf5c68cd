"""Measuring episodes inside the wrappers, which may clip the rewards or end an episode at each lost life."""

from collections.abc import Iterator
from typing import Any

import gymnasium

# By name, since importing SB3's would import torch.
MARKERS = {"Monitor", "RecordEpisodeStatistics"}


class EpisodeMeter:
    """Sums up the episodes of one layer of an env.

    It takes the place of that layer's `reset` and `step`. A wrapper of ours would hide the layer's attributes from
    the user's wrapper around it.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        self._reset, self._step = env.reset, env.step
        env.reset, env.step = self.reset, self.step
        self.reward, self.length = 0.0, 0
        self.has_paid, self.resets = False, 0
        # The reward and length of each episode that has ended, or was left by a reset, until somebody clears it.
        self.closed: list[tuple[float, int]] = []
        # The newest observation and reward.
        self.latest: tuple[Any, Any] = None, None
        # While set, the episode may not go on, whatever the wrappers believe. A reset clears it.
        self.needs_reset = False
        self._is_open = False

    @staticmethod
    def inside(wrapped: gymnasium.Env, bare: gymnasium.Env) -> "EpisodeMeter | None":
        """At the outermost marker, or else on the bare env. None if no wrapper lies outside that place."""
        marked = (layer for layer in layers(wrapped) if MARKERS & {kind.__name__ for kind in type(layer).__mro__})
        layer = next(marked, bare)
        present = getattr(layer.step, "__self__", None)
        if isinstance(present, EpisodeMeter):
            return present
        return None if layer is wrapped else EpisodeMeter(layer)

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        self._close()
        result = self._reset(*arguments, **keywords)
        self.reward, self.length, self._is_open, self.needs_reset = 0.0, 0, True, False
        self.resets += 1
        return result

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        if self.needs_reset:
            raise gymnasium.error.ResetNeeded("A wrapper went on with an episode that was given up.")
        result = self._step(*arguments, **keywords)
        observation, reward, terminated, truncated, _ = result
        self.latest = observation, reward
        self.reward += float(reward)
        self.length += 1
        if reward:
            self.has_paid = True
        if terminated or truncated:
            self._close()
        return result

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.closed.append((self.reward, self.length))


def layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """An env's wrappers from the outside in, and then the env."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)
