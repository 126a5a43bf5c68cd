"""What a network can read in Python, and a recording would therefore freeze."""

import gc
import itertools
import operator
import pickle
from typing import Any

import torch

from .reach import Reach

# From either size on, a comparison costs more than a replay saves.
LARGE_BYTES, LARGE_COUNT = 2**22, 10**5


class Snapshot:
    """The objects within a network's reach. Not the numbers in its tensors, which a replay reads anew."""

    def __init__(self, network: torch.nn.Module) -> None:
        self._reach = reach = Reach(network)
        places = [*reach.attributes, *reach.globals]
        self._holders, self._names = [holder for holder, _ in places], [name for _, name in places]
        self._by_value = [each for each in reach.by_value if getattr(each, "nbytes", 0) <= LARGE_BYTES]
        self._data = [tensor.data for tensor in reach.tensors]
        self._objects, self._values = self._look()
        size = sum(getattr(each, "nbytes", 0) for each in reach.by_value)
        self.is_large = size > LARGE_BYTES or len(self._objects) > LARGE_COUNT

    def holds(self) -> bool:
        objects, values = self._look()
        return values == self._values and all(map(operator.is_, objects, self._objects))

    def restore(self) -> None:
        """Undo what was assigned to the layers' attributes."""
        for (holder, name), value in zip(self._reach.attributes, self._objects, strict=False):
            holder[name] = value
        for tensor, data in zip(self._reach.tensors, self._data, strict=True):
            tensor.data = data

    def _look(self) -> tuple[list[Any], list[Any]]:
        reach = self._reach
        objects = [*map(dict.get, self._holders, self._names), *gc.get_referents(*reach.containers)]
        tensors = [(tensor.data_ptr(), len(tensor._backward_hooks or ())) for tensor in reach.tensors]
        return objects, [len(objects), tensors, *itertools.chain(*reach.dicts), *map(pickle.dumps, self._by_value)]
