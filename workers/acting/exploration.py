"""The exploration noise of off-policy algorithms, on a worker."""

import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle


class ReplicaNoises:
    """A copy of the learner's ActionNoise for each replica. Each has a state of its own, as a random walk has."""

    def __init__(self, indices: Sequence[int]) -> None:
        self._indices, self._pickled = indices, None
        self.copies: list[Any] = [None] * len(indices)

    def follow(self, pickled: bytes | None) -> None:
        """Take over what has changed in the learner's noise since the last call, and nothing else."""
        if pickled == self._pickled:
            return
        for row, index in enumerate(self._indices):
            old, new = _copy_for(index, self._pickled), _copy_for(index, pickled)
            if old is None or type(old) is not type(new):
                self.copies[row] = new
                continue
            for name, value in vars(new).items():
                if name not in vars(old) or cloudpickle.dumps(value) != cloudpickle.dumps(vars(old)[name]):
                    setattr(self.copies[row], name, value)
        self._pickled = pickled


def _copy_for(index: int, pickled: bytes | None) -> Any:
    noise: Any = pickle.loads(pickled) if pickled else None
    # SB3's VectorizedActionNoise holds one for each env.
    return noise.noises[index] if hasattr(noise, "noises") else noise
