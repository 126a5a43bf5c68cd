"""Measuring episodes inside the wrappers, which may clip the rewards or end an episode at each lost life."""

from typing import Any

import gymnasium

from ...envs.adapters.wrappers import layers

# By name, since importing SB3's would import torch.
MARKERS = {"Monitor", "RecordEpisodeStatistics"}


class EpisodeMeter:
    """The running totals of the episodes of one layer of an env.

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
        # Whether a step has come through since somebody cleared it. A wrapper may go around this layer.
        self.has_stepped = False
        # The newest observation and reward.
        self.latest: tuple[Any, Any] = None, None
        self._info: dict[str, Any] = {}
        # While set, a step does not reach the env, and tells the wrappers that time has run out. A reset clears it.
        self.is_cut = False
        self._is_open = False
        # An env may call its own `step` or `reset`, as for an opponent's move. Only the outer call counts.
        self._is_inside = False

    @staticmethod
    def inside(wrapped: gymnasium.Env, bare: gymnasium.Env) -> EpisodeMeter | None:
        """At the outermost marker, or else on the bare env. None if no wrapper lies outside that place."""
        marked = (layer for layer in layers(wrapped) if MARKERS & {kind.__name__ for kind in type(layer).__mro__})
        # A wrapper may have taken off the bare env's time limit.
        kept = (layer for layer in layers(wrapped) if any(layer is each for each in layers(bare)))
        layer = next(marked, next(kept, bare))
        return None if layer is wrapped else EpisodeMeter(layer)

    def cut(self) -> None:
        """The episode may not go on, whatever the wrappers believe."""
        self.is_cut = self._is_open

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        if self._is_inside:
            return self._reset(*arguments, **keywords)
        self._close()
        self._is_inside = True
        try:
            result = self._reset(*arguments, **keywords)
        finally:
            self._is_inside = False
        self.reward, self.length, self._is_open, self.is_cut = 0.0, 0, True, False
        self.latest, self._info = (result[0], None), result[1] or {}
        self.resets += 1
        return result

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        if self._is_inside:
            return self._step(*arguments, **keywords)
        if self.is_cut:
            return self.latest[0], 0.0, False, True, dict(self._info)
        self._is_inside = True
        try:
            result = self._step(*arguments, **keywords)
        finally:
            self._is_inside = False
        observation, reward, terminated, truncated, self._info = result
        self.latest, self.has_stepped = (observation, reward), True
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
