"""Finding an observation that no policy can take."""

import numpy as np
from gymnasium import spaces

from ..batches import Batch, by_key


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
