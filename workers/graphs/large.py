"""The kernels, with large matrix products handed to oneDNN.

It uses torch's threads, and picks its code by the CPU's instructions where BLAS builds go by its make and model.
"""

import numpy as np
import torch

from .kernels import KERNELS, Array, Run

# In multiplications. Below this, the call costs more than it saves.
LARGE = 2**23


def _product(run: Run, out: Array, left: Array, right: Array, bias: Array | None = None) -> bool:
    is_large = out.size * left.shape[1] >= LARGE and min(*out.shape, left.shape[1]) >= 16
    if not (is_large and out.dtype == np.float32 and torch.backends.mkldnn.is_available()):
        return False
    linear, target = torch.ops.mkldnn._linear_pointwise.default, torch.from_numpy(out)
    arguments = torch.from_numpy(left), torch.from_numpy(right.T), None if bias is None else torch.from_numpy(bias)
    run(lambda: target.copy_(linear(*arguments, "none", [], "")))
    return True


def _mm(run: Run, out: Array, left: Array, right: Array) -> None:
    if not _product(run, out, left, right):
        KERNELS["mm.default"](run, out, left, right)


def _addmm(run: Run, out: Array, bias: Array, left: Array, right: Array, *scales: float) -> None:
    if not (bias.shape == out.shape[1:] and scales == (1, 1) and _product(run, out, left, right, bias)):
        KERNELS["addmm.default"](run, out, bias, left, right, *scales)


LARGE_KERNELS = KERNELS | {"mm.default": _mm, "addmm.default": _addmm}
