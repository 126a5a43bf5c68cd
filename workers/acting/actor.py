"""A policy as a worker runs it: one fixed row per replica, and noise that the replica brings."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces

from ..batches import Batch, allocate, by_key, setter, take
from ..graphs.replay import Graph
from ..randomness import seeded_globally


class Weights(NamedTuple):
    """All that may change between two fragments."""

    # In the order of the plan's `weight_names`.
    arrays: list[np.ndarray]
    # For a policy that runs in torch, its whole `network_state.State`.
    state: Any = None


class Probe(NamedTuple):
    """Real observations, and what the learner's policy makes of them.

    `readings` has a row for each: its continuous action, or the numbers that its choice is made from. Rounding may
    tip a choice itself either way.
    """

    observations: Batch
    noise: np.ndarray
    readings: np.ndarray
    # As a share of the largest reading, or of 1.
    tolerance: float

    def admits(self, readings: np.ndarray) -> bool:
        # A masked choice has a huge or infinite reading, which must not set the scale.
        scale = np.abs(self.readings, where=np.abs(self.readings) < 1e6, out=np.zeros_like(self.readings)).max(
            initial=1
        )
        return readings.shape == self.readings.shape and np.allclose(
            readings, self.readings, self.tolerance, self.tolerance * scale, equal_nan=True
        )


class EagerModel(Protocol):
    """A policy that has to run in torch."""

    def load(self, names: list[str], weights: Weights) -> None: ...

    def act(self, actor: "Actor", rows: Iterable[int]) -> None: ...

    def read(self, actor: "Actor") -> np.ndarray:
        """The readings of the first block."""
        ...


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
            # The other blocks are bound when they are first used.
            self._replays = {0: plan.model.bind(self.block(0))}
        else:
            self._eager = plan.model()

    def block(self, start: int) -> dict[str, np.ndarray]:
        """The buffers of the block that begins at a row, under their names in the graph."""
        rows = slice(start, start + self.plan.block)
        observed = {f"observation/{key}": part for key, part in by_key(take(self.observations, rows)).items()}
        return {**observed, "noise": self.noise[rows], "actions": self.actions[rows]}

    def load(self, weights: Weights) -> None:
        if self._eager:
            self._eager.load(self.plan.weight_names, weights)
        else:
            for ours, new in zip(self._weights, weights.arrays, strict=True):
                ours[...] = new

    def act(self, rows: Iterable[int]) -> None:
        if self._eager:
            self._eager.act(self, rows)
            return
        size = self.plan.block
        for block in (0,) if len(self.actions) == size else {row // size for row in rows}:
            if block not in self._replays:
                self._replays[block] = self._graph().bind(self.block(block * size))
            self._replays[block]()

    def agrees(self, weights: Weights, probe: Probe) -> bool:
        """Load the weights, and say whether they then give the probe's readings."""
        self.load(weights)
        return probe.admits(self.read(probe))

    def read(self, probe: Probe) -> np.ndarray:
        """The readings for a probe's observations, with the weights that are loaded."""
        size, readings = self.plan.block, []
        for start in range(0, len(probe.noise), size):
            rows = slice(start, start + size)
            setter(self.observations)(slice(size), take(probe.observations, rows))
            self.noise[:size], self.starts[:size] = probe.noise[rows], True
            with seeded_globally(start):
                readings.append(self._eager.read(self) if self._eager else self._read_replay())
        return np.concatenate(readings)

    def _read_replay(self) -> np.ndarray:
        self.act((0,))
        return self._graph().array("readings").copy()

    def _graph(self) -> Graph:
        assert isinstance(self.plan.model, Graph)
        return self.plan.model
