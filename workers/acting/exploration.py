"""The randomness in a stream's actions. It comes from the replica's own generator."""

import pickle
import sys
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces

from ..worlds.replica import Replica
from .actor import Noise
from .seat import Seat


class Exploration:
    """One stream's source of the policy's noise, and of off-policy runs' random actions and action noise.

    Unless it `is_repeatable`, action noise draws from NumPy's global generator. The learner may be using that
    meanwhile, on another thread, so the replica's own cannot be put in its place.
    """

    def __init__(self, replica: Replica | Seat, is_repeatable: bool) -> None:
        self._replica, self._is_repeatable = replica, is_repeatable
        self._held: np.ndarray | None = None
        # The learner's ActionNoise, and this stream's copy, which has a state of its own as a random walk has.
        self._pickled: bytes | None = None
        self._action_noise: Any = None

    def noise(self, kind: Noise, first_step: int, steps: int, afresh: bool = False) -> Sequence[np.ndarray]:
        """The policy's noise for these steps of a rollout. A draw that an earlier part of it made is held on to."""
        if kind.shape == (0,):
            return np.empty((steps, 0), np.float32)  # pyright: ignore[reportReturnType]
        hold = kind.hold or sys.maxsize
        first, last = first_step // hold, (first_step + steps - 1) // hold
        draws = getattr(self._replica.rng, kind.distribution)(size=(last - first + 1, *kind.shape)).astype(np.float32)
        if hold == 1:
            return draws
        if first_step % hold and self._held is not None and not afresh:
            draws[0] = self._held
        self._held = draws[-1]
        # Views, since one draw of gSDE's is a whole matrix.
        return [draws[step // hold - first] for step in range(first_step, first_step + steps)]

    def follow(self, pickled: bytes | None) -> None:
        """Take over what has changed in the learner's action noise since the last call, and nothing else."""
        if pickled == self._pickled:
            return
        old, new, self._pickled = self._copy_of(self._pickled), self._copy_of(pickled), pickled
        if old is None or type(old) is not type(new):
            self._action_noise = new
            return
        for name, value in vars(new).items():
            if name not in vars(old) or cloudpickle.dumps(value) != cloudpickle.dumps(vars(old)[name]):
                setattr(self._action_noise, name, value)

    def perturb(self, action: Any, space: Any, random_chance: float) -> Any:
        """The policy's action, or by chance a uniformly random one, with the action noise on top."""
        rng = self._replica.rng
        if random_chance and rng.random() < random_chance:
            action = rng.integers(space.n) if isinstance(space, spaces.Discrete) else rng.uniform(-1, 1, space.shape)
        if self._action_noise:
            if not self._replica.length:
                self._action_noise.reset()
            action = np.clip(action + self._draw_action_noise(), -1, 1)
        return space.dtype.type(action)

    def _draw_action_noise(self) -> np.ndarray:
        if not self._is_repeatable:
            return self._action_noise()
        # SB3's noise classes draw from NumPy's global generator.
        shared: Any = np.random
        theirs = shared.get_bit_generator()
        shared.set_bit_generator(self._replica.rng.bit_generator)
        try:
            return self._action_noise()
        finally:
            shared.set_bit_generator(theirs)

    def _copy_of(self, pickled: bytes | None) -> Any:
        noise: Any = pickle.loads(pickled) if pickled else None
        # SB3's VectorizedActionNoise holds one for each env.
        return noise.noises[self._replica.index % len(noise.noises)] if hasattr(noise, "noises") else noise
