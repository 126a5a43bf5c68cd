"""What a network can read in Python, and a recording would therefore freeze."""

import gc
import operator
import pickle
from typing import Any

import torch

from .reach import Reach


class Snapshot:
    """The objects within a network's reach. Not the numbers in its tensors, which a replay reads anew."""

    def __init__(self, network: torch.nn.Module) -> None:
        self._reach = reach = Reach(network)
        self._holders, self._names = [holder for holder, _ in reach.places], [name for _, name in reach.places]
        self._data = [tensor.data for tensor in reach.tensors]
        self._objects, self._values = self._look()

    def holds(self) -> bool:
        objects, values = self._look()
        return values == self._values and all(map(operator.is_, objects, self._objects))

    def restore(self) -> None:
        """Undo what was assigned to attributes and globals."""
        for holder, name, value in zip(self._holders, self._names, self._objects, strict=False):
            holder[name] = value
        for tensor, data in zip(self._reach.tensors, self._data, strict=True):
            tensor.data = data

    def _look(self) -> tuple[list[Any], list[Any]]:
        reach = self._reach
        objects = [*map(dict.get, self._holders, self._names), *gc.get_referents(*reach.containers)]
        addresses, contents = map(torch.Tensor.data_ptr, reach.tensors), map(pickle.dumps, reach.by_value)
        return objects, [len(objects), *map(len, reach.attributes), *addresses, *contents]
