"""Observations in bulk: an array, or a dict or tuple of them, as the space has it."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

Batch = Any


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
    return each(lambda array: array[index], batch)


def join(batches: list[Batch], axis: int = 0) -> Batch:
    return batches[0] if len(batches) == 1 else each(lambda *arrays: np.concatenate(arrays, axis), *batches)


def setter(batch: Batch) -> Callable[[Any, Any], Any]:
    """A function of (index, observation) that copies the observation in."""
    if isinstance(batch, np.ndarray):
        return batch.__setitem__
    return lambda index, observation: each(lambda array, value: array.__setitem__(index, value), batch, observation)


def by_key(batch: Batch) -> dict[str, Any]:
    """The parts of a flat dict or Dict space. Anything else is one part, with the empty key."""
    if isinstance(batch, spaces.Dict):
        return batch.spaces
    return batch if isinstance(batch, dict) else {"": batch}


def bad_observation(batch: Batch, whole: spaces.Space, leading: int) -> tuple[list[int], str] | None:
    """Where on the `leading` axes the first observation is that no policy can take, and what is wrong with it."""
    for key, space in by_key(whole).items():
        values = by_key(batch)[key]
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            good = (values >= 0) & (values < (space.n if isinstance(space, spaces.Discrete) else space.nvec))
        elif values.dtype.kind == "f":
            good = np.isfinite(values)
        else:
            continue
        if not good.all():
            place = np.argwhere(~good)[0].tolist()
            name = f"observation{[key] if key else ''}{place[leading:] or ''}"
            return place[:leading], f"{name} is {values[tuple(place)]}, which a policy for {space} cannot take."
    return None


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, and every new batch then pays for its page faults."""
    mmap_threshold, trim_threshold = -3, -1
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 * 2**20)
        mallopt(trim_threshold, 256 * 2**20)
