"""The process's own random generators, which envs and networks may draw from."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Python's, NumPy's and torch's generators start from the seed, as under SB3, and are put back afterwards."""
    # Most workers never import torch.
    in_torch = getattr(sys.modules.get("torch"), "default_generator", None)
    before = random.getstate(), np.random.get_state(), in_torch and in_torch.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if in_torch:
        in_torch.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        if in_torch:
            in_torch.set_state(before[2])
