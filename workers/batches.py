"""Observations in bulk: an array, or a dict or tuple of them, as the space has it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

Batch = Any
_CONTAINERS = dict, tuple


def allocate(space: spaces.Space, *leading: int) -> Batch:
    if isinstance(space, spaces.Dict):
        return {key: allocate(part, *leading) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(allocate(part, *leading) for part in space)
    return np.zeros((*leading, *(space.shape or ())), space.dtype)


def each(function: Callable[..., Any], first: Batch, *others: Batch) -> Batch:
    """Apply a function to the corresponding arrays of one or more batches."""
    if isinstance(first, dict):
        return {key: each(function, part, *(other[key] for other in others)) for key, part in first.items()}
    if isinstance(first, tuple):
        return tuple(each(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


def take(batch: Batch, index: Any) -> Batch:
    """A view, for the indices that give one."""
    return each(lambda array: array[index], batch) if isinstance(batch, _CONTAINERS) else batch[index]


def count_rows(batch: Batch) -> int:
    return len(next(iter(by_key(batch).values())))


def join(batches: list[Batch], axis: int = 0) -> Batch:
    return batches[0] if len(batches) == 1 else each(lambda *arrays: np.concatenate(arrays, axis), *batches)


def setter(batch: Batch) -> Callable[[Any, Any], Any]:
    """A function of (index, observation) that copies the observation in."""
    if isinstance(batch, np.ndarray):
        return batch.__setitem__
    return lambda index, observation: each(lambda array, value: array.__setitem__(index, value), batch, observation)


def by_key(batch: Batch) -> dict[str, Any]:
    """The parts of a flat dict or Dict space. Anything else is one part, with the empty key."""
    if isinstance(batch, dict):
        return batch
    # An array is ruled out first, since asking for an abstract class is slow.
    return batch.spaces if type(batch) is not np.ndarray and isinstance(batch, spaces.Dict) else {"": batch}
