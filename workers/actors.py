"""A policy as a worker runs it: one fixed row per replica, and noise that the replica brings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from .batches import Batch, allocate, by_key, take
from .graphs.replay import Graph


class EagerModel(Protocol):
    """A policy that has to run in torch."""

    def load(self, weights: dict[str, np.ndarray]) -> None: ...

    def act(self, actor: "Actor", rows: Iterable[int]) -> None: ...


@dataclass
class Noise:
    """The random input that turns a policy's output into a sample. Zeros give its most likely action."""

    # A method of `numpy.random.Generator`.
    distribution: str = "standard_normal"
    shape: tuple[int, ...] = (0,)
    # Steps that one draw lasts. None: the whole fragment.
    hold: int | None = 1


@dataclass
class ActorPlan:
    model: Graph | Callable[[], EagerModel]
    weight_names: list[str]
    # A row's output changes in its last bits with the batch's size, so rows are served in blocks of one size.
    block: int
    observation_space: spaces.Space
    action_space: spaces.Space
    noise: Noise
    # Whether continuous actions come in [-1, 1] and not in the env's own range.
    squashed: bool

    def to_env(self) -> Callable[[Any], Any]:
        """From the action that the learner stores to a new one that the env may keep or change."""
        space = self.action_space
        if not isinstance(space, spaces.Box):
            return np.array if space.shape else int
        low, high = space.low, space.high
        if self.squashed:
            return lambda action: np.minimum(low + 0.5 * (action + 1.0) * (high - low), high)
        return lambda action: np.minimum(np.maximum(action, low), high)


class Actor:
    """Write a row of `observations` and `noise`, call `act`, and read that row of `actions`."""

    def __init__(self, plan: ActorPlan, rows: int) -> None:
        self.plan = plan
        starts = range(0, rows, plan.block)
        rows = len(starts) * plan.block
        self.observations: Batch = allocate(plan.observation_space, rows)
        self.noise = np.zeros((rows, *plan.noise.shape), np.float32)
        self.actions: np.ndarray = allocate(plan.action_space, rows)
        # For recurrent policies: set a row when its episode starts.
        self.starts = np.ones(rows, bool)
        self.for_env = plan.to_env()
        if isinstance(plan.model, Graph):
            self._eager = None
            self._weights = [plan.model.array(name) for name in plan.weight_names]
            self._blocks = [plan.model.bind(self.block(start)) for start in starts]
        else:
            self._eager = plan.model()

    def block(self, start: int) -> dict[str, np.ndarray]:
        """The buffers of the block that begins at a row, under their names in the graph."""
        rows = slice(start, start + self.plan.block)
        observed = {f"observation/{key}": part for key, part in by_key(take(self.observations, rows)).items()}
        return {**observed, "noise": self.noise[rows], "actions": self.actions[rows]}

    def load(self, weights: Sequence[np.ndarray]) -> None:
        if self._eager:
            self._eager.load(dict(zip(self.plan.weight_names, weights, strict=True)))
        else:
            for ours, new in zip(self._weights, weights, strict=True):
                ours[...] = new

    def act(self, rows: Iterable[int]) -> None:
        if self._eager:
            self._eager.act(self, rows)
        elif len(self._blocks) == 1:
            self._blocks[0]()
        else:
            for block in {row // self.plan.block for row in rows}:
                self._blocks[block]()
