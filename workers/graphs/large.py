"""Handing large operators to torch's threads, and large matrix products to oneDNN where that is faster.

oneDNN picks its code by the CPU's instructions, where BLAS builds go by its make and model and can miss AVX-512.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..internals.torch_internals import onednn_linear
from .kernels import KERNELS, Array, Kernel, Run

# In multiplications. Below this, the call costs more than it saves.
LARGE = 2**23
# In values. From here on torch shares the work, and each thread finds its half of a product in its own cache.
LARGE_ACTIVATION = 2**16
# In values. From here on a call of torch's costs less than the passes of NumPy's that it replaces.
LARGE_TANH = 2**13
# Without it, torch's BLAS is ahead of oneDNN, and every library's tanh takes three times as long as a sigmoid.
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
_MINUS_ONE, _MINUS_TWO = torch.tensor(-1.0), torch.tensor(-2.0)


def _pays(*sizes: int) -> bool:
    return math.prod(sizes) >= LARGE and min(sizes) >= 16


class LargeLinears(TorchFunctionMode):
    """A mode in which, given AVX-512, a large linear layer runs in oneDNN, and so does its gradient."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if HAS_AVX512 and func is torch.nn.functional.linear and not kwargs:
            inputs, weight, *bias = args
            if inputs.dim() == 2 and inputs.dtype == torch.float32 and _pays(len(inputs), *weight.shape):
                return func(inputs.to_mkldnn(), weight, *bias).to_dense()
        return func(*args, **kwargs or {})


def _product(run: Run, out: Array, left: Array, right: Array, bias: Array | None = None) -> bool:
    if not (out.dtype == np.float32 and _pays(*out.shape, left.shape[1])):
        return False
    target, first, second = map(torch.from_numpy, (out, left, right))
    offset = None if bias is None else torch.from_numpy(bias)
    if HAS_AVX512:
        weight = second.T
        run(lambda: target.copy_(onednn_linear(first, weight, offset)))
    elif offset is None:
        run(torch.mm, first, second, out=target)
    else:
        run(torch.addmm, offset, first, second, out=target)
    return True


def _mm(run: Run, out: Array, left: Array, right: Array) -> None:
    if not _product(run, out, left, right):
        KERNELS["mm.default"](run, out, left, right)


def _addmm(run: Run, out: Array, bias: Array, left: Array, right: Array, *scales: float) -> None:
    if not (bias.shape == out.shape[1:] and scales == (1, 1) and _product(run, out, left, right, bias)):
        KERNELS["addmm.default"](run, out, bias, left, right, *scales)


def _is_large(out: Array) -> bool:
    return out.size >= LARGE_ACTIVATION


def _is_large_tanh(out: Array) -> bool:
    return not HAS_AVX512 and out.size >= LARGE_TANH and out.dtype == np.float32


def _tanh_by_sigmoid(source: torch.Tensor, out: torch.Tensor) -> None:
    """Off by up to 2e-7, as the next layer's sum is anyway. Near ±1, where SAC looks closely, it loses nothing."""
    torch.abs(source, out=out).mul_(_MINUS_TWO).sigmoid_()
    torch.add(_MINUS_ONE, out, alpha=2, out=out).copysign_(source)


def _activation(name: str, pays: Callable[[Array], bool], function: Any, result_keyword: str) -> Kernel:
    """A kernel that calls torch's `function` where that pays, and is otherwise NumPy's of that name."""

    def emit(run: Run, out: Array, *arguments: Any) -> None:
        if not pays(out):
            return KERNELS[name](run, out, *arguments)
        shared = (torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in arguments)
        return run(function, *shared, **{result_keyword: torch.from_numpy(out)})

    return emit


_ACTIVATIONS = [
    ("relu.default", _is_large, functools.partial(torch.clamp_min, min=0), "out"),
    ("relu_.default", _is_large, functools.partial(torch.clamp_min, min=0), "out"),
    ("threshold_backward.default", _is_large, torch.ops.aten.threshold_backward.grad_input, "grad_input"),
    ("tanh.default", _is_large_tanh, _tanh_by_sigmoid, "out"),
    ("tanh_backward.default", _is_large_tanh, torch.ops.aten.tanh_backward.grad_input, "grad_input"),
]
LARGE_KERNELS = KERNELS | {"mm.default": _mm, "addmm.default": _addmm}
LARGE_KERNELS |= {name: _activation(name, *how) for name, *how in _ACTIVATIONS}
