"""A policy as a worker runs it: one fixed row per replica, and noise that the replica brings."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces

from ..batches import Batch, allocate, by_key, setter, take
from ..graphs.replay import Graph
from ..randomness import seeded_globally
from .probe import Probe


class Weights(NamedTuple):
    """A policy's data: all that may change between two fragments."""

    # In the order of the plan's `weight_names`.
    arrays: list[np.ndarray]
    # For a policy that runs in torch, its whole `ObjectState`.
    state: Any = None


class EagerModel(Protocol):
    """A policy that has to run in torch."""

    def load(self, names: list[str], weights: Weights) -> None: ...

    def act(self, actor: Actor, rows: Collection[int]) -> None: ...

    def read(self, actor: Actor) -> np.ndarray:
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
    """All that it takes to build an actor, but for the weights."""

    model: Graph | Callable[[], EagerModel]
    weight_names: list[str]
    # A row's output changes in its last bits with the batch's size, so rows are served in blocks of one size.
    block: int
    observation_space: spaces.Space
    action_space: spaces.Space
    noise: Noise
    # Whether continuous actions come in [-1, 1] and not in the env's own range.
    squashed: bool
    # The values in a row's mask of legal actions, and in its recurrent state. 0 for a policy that takes none.
    mask_width: int = 0
    state_width: int = 0
    with_log_probs: bool = False
    # Whether the critic's value comes too, from the same pass through a costly shared network.
    with_values: bool = False
    # Whether the rows that ask are copied into one block, and not served where they are. That is cheaper when few ask
    # at a time, but the last bits of a row's output may then depend on which others do.
    gathers: bool = False

    def to_env(self) -> Callable[[Any], Any]:
        """From the action that the learner stores to a new one that the env may keep or change."""
        space = self.action_space
        if not isinstance(space, spaces.Box):
            return np.array if space.shape else int
        low, high = space.low, space.high
        if self.squashed:
            span = high - low
            return lambda action: np.minimum(low + 0.5 * (action + 1.0) * span, high)
        return lambda action: np.minimum(np.maximum(action, low), high)


class Actor:
    """The policy step, (observation, mask, state, noise) -> (action, log-prob, state), with a row for each stream.

    `show` a row its observation, write its `noise`, call `act`, and read that row of `actions`. The row's state goes
    on from step to step. Training, evaluation and `load_policy` all act through this class.
    """

    def __init__(self, plan: ActorPlan, rows: int) -> None:
        self.plan = plan
        # The first row of the block that the others are gathered in.
        self._gathered = -(-rows // plan.block) * plan.block
        rows = self._gathered + plan.gathers * plan.block
        self.observations: Batch = allocate(plan.observation_space, rows)
        self.noise = np.zeros((rows, *plan.noise.shape), np.float32)
        self.actions: np.ndarray = allocate(plan.action_space, rows)
        self.log_probs, self.values = np.zeros((2, rows), np.float32)
        self.masks = np.ones((rows, plan.mask_width), bool)
        # A whole block is computed at once, but only the rows that asked move on to their next state.
        self.states, self.next_states = (np.zeros((rows, plan.state_width), np.float32) for _ in range(2))
        self.for_env, self._set_observation = plan.to_env(), setter(self.observations)
        # Without those that the policy has no use for.
        inputs = *by_key(self.observations).values(), self.masks, self.states, self.noise
        self._inputs = [array for array in inputs if array.size]
        self._outputs = [self.actions, *[self.log_probs] * plan.with_log_probs, *[self.values] * plan.with_values]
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
        others = {"mask": self.masks, "state": self.states, "noise": self.noise}
        others |= {
            "actions": self.actions,
            "log_probs": self.log_probs,
            "values": self.values,
            "next_state": self.next_states,
        }
        return observed | {name: array[rows] for name, array in others.items()}

    def show(self, row: int, observation: Any, mask: np.ndarray | None, starts_episode: bool) -> None:
        self._set_observation(row, observation)
        if mask is not None:
            self.masks[row] = mask
        if starts_episode and self.plan.state_width:
            self.states[row] = 0

    def load(self, weights: Weights) -> None:
        if self._eager:
            self._eager.load(self.plan.weight_names, weights)
        else:
            for ours, new in zip(self._weights, weights.arrays, strict=True):
                ours[...] = new

    def act(self, rows: Collection[int]) -> None:
        if self.plan.gathers:
            self._act_gathered(list(rows))
            return
        self._compute(rows)
        if self.plan.state_width:
            self.states[list(rows)] = self.next_states[list(rows)]

    def agrees(self, weights: Weights, probe: Probe) -> bool:
        """Load the weights, and say whether they then give the probe's readings."""
        self.load(weights)
        return probe.admits(self.read(probe))

    def read(self, probe: Probe) -> np.ndarray:
        """The readings for a probe's observations, with the weights that are loaded. The rows stay as they were."""
        size, readings = self.plan.block, []
        kept = [(array, array[:size].copy()) for array in (*self._inputs, *self._outputs)]
        for start in range(0, len(probe.noise), size):
            rows = slice(start, start + size)
            self._set_observation(slice(size), take(probe.observations, rows))
            self.noise[:size], self.masks[:size] = probe.noise[rows], True
            # From a state of zeros, the weights that multiply it would go unchecked.
            self.states[:size] = np.cos(np.arange(self.plan.state_width)) / 2
            with seeded_globally(start):
                readings.append(self._eager.read(self) if self._eager else self._read_replay())
        for array, before in kept:
            array[:size] = before
        return np.concatenate(readings)

    def _act_gathered(self, rows: list[int]) -> None:
        size, first = self.plan.block, self._gathered
        for start in range(0, len(rows), size):
            asking = np.array(rows[start : start + size], np.intp)
            places = slice(first, first + len(asking))
            for array in self._inputs:
                array[places] = array.take(asking, 0)
            self._compute((first,))
            for array in self._outputs:
                array[asking] = array[places]
            if self.plan.state_width:
                self.states[asking] = self.next_states[places]

    def _compute(self, rows: Collection[int]) -> None:
        """The whole blocks that these rows lie in."""
        if self._eager:
            self._eager.act(self, rows)
        else:
            self._replay(rows)

    def _replay(self, rows: Collection[int]) -> None:
        size = self.plan.block
        for block in (0,) if len(self.actions) == size else {row // size for row in rows}:
            if block not in self._replays:
                self._replays[block] = self._graph().bind(self.block(block * size))
            self._replays[block]()

    def _read_replay(self) -> np.ndarray:
        self._replay((0,))
        return self._graph().array("readings").copy()

    def _graph(self) -> Graph:
        assert isinstance(self.plan.model, Graph)
        return self.plan.model
