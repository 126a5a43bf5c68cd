"""Finding an observation or a reward that no algorithm can take."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from ...envs.errors import ProtocolError
from ..batches import Batch, by_key
from .fragments import Fragment


class BadObservation(NamedTuple):
    """A row of a batch, and a sentence on what is wrong with it."""

    row: int
    problem: str


def bad_observation(batch: Batch, whole: spaces.Space) -> BadObservation | None:
    for key, space in by_key(whole).items():
        values = by_key(batch)[key]
        if values.dtype.kind == "f":
            good = np.isfinite(values)
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            good = (values >= 0) & (values < (space.n if isinstance(space, spaces.Discrete) else space.nvec))
        else:
            continue
        if not good.all():
            row, *place = np.argwhere(~good)[0].tolist()
            name = f"observation{[key] if key else ''}{place or ''}"
            return BadObservation(row, f"{name} is {values[row, *place]}, which a policy for {space} cannot take.")
    return None


def refuse_bad_values(fragment: Fragment, space: spaces.Space, replicas: int) -> None:
    """Once per fragment, since a check at each step would cost more than a cheap env does."""
    if not (is_finite := np.isfinite(fragment.rewards)).all():
        raise ProtocolError(f"Replica {fragment.streams()[is_finite.argmin()] % replicas}: a reward is not finite.")
    if found := bad_observation(fragment.observations, space):
        raise ProtocolError(f"Replica {fragment.streams()[found.row] % replicas}: {found.problem}")
    if found := bad_observation(fragment.last_observations, space):
        raise ProtocolError(f"Replica {fragment.segments[found.row].stream % replicas}: {found.problem}")
