"""Finding an observation that no policy can take."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from ..batches import Batch, by_key


class BadObservation(NamedTuple):
    """A row of a batch, and a sentence on what is wrong with it."""

    row: int
    problem: str


def bad_observation(batch: Batch, whole: spaces.Space) -> BadObservation | None:
    for key, space in by_key(whole).items():
        values = by_key(batch)[key]
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            good = (values >= 0) & (values < (space.n if isinstance(space, spaces.Discrete) else space.nvec))
        elif values.dtype.kind == "f":
            good = np.isfinite(values)
        else:
            continue
        if not good.all():
            row, *place = np.argwhere(~good)[0].tolist()
            name = f"observation{[key] if key else ''}{place or ''}"
            return BadObservation(row, f"{name} is {values[row, *place]}, which a policy for {space} cannot take.")
    return None
