"""torch's common operators in NumPy.

A kernel runs once, when a graph is bound. It gets the operator's result buffer and arguments, and calls
`run(function, *arguments)` for each NumPy call to repeat at every replay. `out` may be its first argument.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Run = Callable[..., None]
Kernel = Callable[..., None]
Array = np.ndarray

KERNELS: dict[str, Kernel] = {}

# NumPy is slow along an axis this short, so reductions over one are unrolled.
SHORT_AXIS = 8


def kernel(*names: str) -> Callable[[Kernel], Kernel]:
    """Register for `name` and for its in-place twin."""

    def register(function: Kernel) -> Kernel:
        for name in names:
            operator, _, overload = name.partition(".")
            KERNELS[f"{operator}.{overload or 'default'}"] = KERNELS[f"{operator}_.{overload or 'default'}"] = function
        return function

    return register


def _operand(value: Any, like: Array) -> Any:
    """A Python number as an array, which NumPy would otherwise make at every call."""
    return np.array(value, like.dtype) if isinstance(value, int | float) and like.dtype.kind == "f" else value


def _elementwise(function: np.ufunc) -> Kernel:
    def emit(run: Run, out: Array, first: Array, *others: Any) -> None:
        run(function, first, *(_operand(other, first) for other in others), out=out)

    return emit


for _name in ("abs", "exp", "expm1", "log", "log1p", "sqrt", "tanh", "sign", "reciprocal", "minimum", "maximum"):
    kernel(_name)(_elementwise(getattr(np, _name)))
for _name in ("logical_and", "logical_or", "logical_not"):
    kernel(_name)(_elementwise(getattr(np, _name)))
for _name, _function in {
    "mul": np.multiply,
    "div": np.divide,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}.items():
    kernel(f"{_name}.Tensor", f"{_name}.Scalar")(_elementwise(_function))
kernel("neg")(_elementwise(np.negative))
kernel("isnan")(_elementwise(np.isnan))


def _with_alpha(function: np.ufunc) -> Kernel:
    def emit(run: Run, out: Array, first: Array, second: Any, alpha: float) -> None:
        if alpha != 1:
            second = _temporary(run, np.multiply, out, second, _operand(alpha, out))
        run(function, first, _operand(second, out), out=out)

    return emit


kernel("add.Tensor", "add.Scalar")(_with_alpha(np.add))
kernel("sub.Tensor", "sub.Scalar")(_with_alpha(np.subtract))


def _temporary(run: Run, function: np.ufunc, like: Array, *arguments: Any) -> Array:
    result = np.empty_like(like)
    run(function, *arguments, out=result)
    return result


@kernel("rsub.Scalar")
def _rsub(run: Run, out: Array, first: Array, second: float, alpha: float) -> None:
    KERNELS["sub.Tensor"](run, out, _operand(second, out), first, alpha)


@kernel("clone", "_to_copy", "lift_fresh_copy")
def _clone(run: Run, out: Array, source: Array, *_: Any) -> None:
    run(np.copyto, out, source, "unsafe")


@kernel("copy", "fill.Scalar", "fill.Tensor", "full_like")
def _copy(run: Run, out: Array, _: Array, source: Any, *__: Any) -> None:
    run(np.copyto, out, source, "unsafe")


@kernel("zeros", "zeros_like", "new_zeros", "zero")
def _zeros(run: Run, out: Array, *_: Any) -> None:
    run(out.fill, 0)


@kernel("ones", "ones_like", "new_ones")
def _ones(run: Run, out: Array, *_: Any) -> None:
    run(out.fill, 1)


@kernel("scalar_tensor")
def _scalar(run: Run, out: Array, value: float, *_: Any) -> None:
    run(out.fill, value)


@kernel("empty.memory_format", "empty_like", "new_empty")
def _empty(*_: Any) -> None:
    pass


@kernel("mm", "bmm", "dot")
def _matmul(run: Run, out: Array, left: Array, right: Array) -> None:
    # NumPy does not hand an outer product to BLAS, and its own loop for one is slow.
    run(np.multiply if left.ndim > 1 and left.shape[-1] == 1 else np.matmul, left, right, out=out)


@kernel("addmm")
def _addmm(run: Run, out: Array, bias: Array, left: Array, right: Array, beta: float, alpha: float) -> None:
    if (beta, alpha) != (1, 1) or np.may_share_memory(out, bias):
        raise NotImplementedError("a scaled or in-place addmm")
    _matmul(run, out, left, right)
    run(np.add, out, bias, out=out)


@kernel("pow.Tensor_Scalar")
def _pow(run: Run, out: Array, base: Array, exponent: float) -> None:
    if exponent in (1, 2):
        run(np.square if exponent == 2 else np.positive, base, out=out)
    else:
        run(np.power, base, _operand(exponent, out), out=out)


def _zeros_like(like: Array) -> Array:
    """In the same layout, so that NumPy sees one flat loop. All share their memory, which then stays in the cache."""
    is_dense = (
        like.size and sum((size - 1) * step for size, step in zip(like.shape, like.strides, strict=True)) < like.nbytes
    )
    return np.ndarray(like.shape, like.dtype, _zero_bytes(like.nbytes), strides=like.strides if is_dense else None)


@functools.cache
def _zero_bytes(count: int) -> bytes:
    return bytes(count)


@kernel("relu")
def _relu(run: Run, out: Array, source: Array) -> None:
    # Against a whole array NumPy uses SIMD, and against a scalar it does not.
    run(np.maximum, source, _zeros_like(source), out=out)


@kernel("sigmoid")
def _sigmoid(run: Run, out: Array, source: Array) -> None:
    run(np.negative, source, out=out)
    run(np.exp, out, out=out)
    run(np.add, out, _operand(1, out), out=out)
    run(np.reciprocal, out, out=out)


@kernel("clamp", "clamp.Tensor", "clamp_min", "hardtanh")
def _clamp(run: Run, out: Array, source: Array, low: Any, high: Any = None) -> None:
    for function, bound in ((np.maximum, low), (np.minimum, high)):
        if bound is not None:
            run(function, source, _operand(bound, out), out=out)
            source = out


@kernel("where.self")
def _where(run: Run, out: Array, condition: Array, chosen: Array, other: Array) -> None:
    run(lambda: np.copyto(out, np.where(condition, chosen, other), "unsafe"))


@kernel("masked_fill.Scalar")
def _masked_fill(run: Run, out: Array, source: Array, mask: Array, value: float) -> None:
    _where(run, out, mask, _operand(value, out), source)


@kernel("tanh_backward")
def _tanh_backward(run: Run, out: Array, gradient: Array, result: Array) -> None:
    run(np.square, result, out=out)
    run(np.subtract, _operand(1, out), out, out=out)
    run(np.multiply, out, gradient, out=out)


@kernel("threshold_backward")
def _threshold_backward(run: Run, out: Array, gradient: Array, source: Array, threshold: float) -> None:
    run(np.greater, source, _operand(threshold, source), out=out)
    run(np.multiply, out, gradient, out=out)


def _axes(source: Array, dims: Any) -> tuple[int, ...]:
    return tuple(dim % source.ndim for dim in dims) if dims and source.ndim else tuple(range(source.ndim))


def _kept(source: Array, dims: Any) -> Array:
    """A buffer for a reduction over `dims` that broadcasts back against `source`."""
    axes = _axes(source, dims)
    return np.empty([1 if axis in axes else size for axis, size in enumerate(source.shape)], source.dtype)


def _reduce(run: Run, function: np.ufunc, out: Array, source: Array, dims: Any) -> None:
    axes = _axes(source, dims)
    if out.ndim == source.ndim:
        out = out.squeeze(axes)
    if len(axes) == 1 and source.dtype == out.dtype and source.shape[axes[0]] <= SHORT_AXIS:
        total, *others = (source[(slice(None),) * axes[0] + (index, ...)] for index in range(source.shape[axes[0]]))
        for other in others:
            run(function, total, other, out=out)
            total = out
        if not others:
            run(np.copyto, out, total)
    elif function is np.add and axes == (0,) and source.ndim <= 2 and source.dtype == out.dtype == np.float32:
        run(np.matmul, np.ones(len(source), source.dtype), source, out=out)
    else:
        run(function.reduce, source, axes, out.dtype, out)


@kernel("sum", "sum.dim_IntList")
def _sum(run: Run, out: Array, source: Array, dims: Any = None, *_: Any) -> None:
    _reduce(run, np.add, out, source, dims)


@kernel("mean", "mean.dim")
def _mean(run: Run, out: Array, source: Array, dims: Any = None, *_: Any) -> None:
    _reduce(run, np.add, out, source, dims)
    run(np.divide, out, _operand(source.size // out.size, out), out=out)


@kernel("std.correction")
def _std(run: Run, out: Array, source: Array, dims: Any, correction: float | None, _: bool) -> None:
    mean, deviations = _kept(source, dims), np.empty_like(source)
    _mean(run, mean, source, dims)
    run(np.subtract, source, mean, out=deviations)
    run(np.square, deviations, out=deviations)
    _reduce(run, np.add, out, deviations, dims)
    run(np.divide, out, _operand(source.size // out.size - (1 if correction is None else correction), out), out=out)
    run(np.sqrt, out, out=out)


@kernel("amax")
def _amax(run: Run, out: Array, source: Array, dims: Any, _: bool) -> None:
    _reduce(run, np.maximum, out, source, dims)


@kernel("argmax")
def _argmax(run: Run, out: Array, source: Array, dim: int | None, keepdim: bool) -> None:
    run(source.argmax, dim, out, keepdims=keepdim)


def _exponentials(run: Run, out: Array, source: Array, dims: Any) -> tuple[Array, Array]:
    """Put exp(source - peak) in `out`, and return the peak and the sum over `dims`."""
    peak, total = _kept(source, dims), _kept(source, dims)
    _reduce(run, np.maximum, peak, source, dims)
    run(np.subtract, source, peak, out=out)
    run(np.exp, out, out=out)
    _reduce(run, np.add, total, out, dims)
    return peak, total


@kernel("logsumexp")
def _logsumexp(run: Run, out: Array, source: Array, dims: Any, _: bool) -> None:
    peak, total = _exponentials(run, np.empty_like(source), source, dims)
    run(np.log, total, out=total)
    run(np.add, total.reshape(out.shape), peak.reshape(out.shape), out=out)


@kernel("_softmax")
def _softmax(run: Run, out: Array, source: Array, dim: int, _: bool) -> None:
    run(np.divide, out, _exponentials(run, out, source, [dim])[1], out=out)


@kernel("_softmax_backward_data")
def _softmax_backward(run: Run, out: Array, gradient: Array, result: Array, dim: int, _: Any) -> None:
    total = _kept(out, [dim])
    run(np.multiply, gradient, result, out=out)
    _reduce(run, np.add, total, out, [dim])
    run(np.subtract, gradient, total, out=out)
    run(np.multiply, out, result, out=out)


def _flat_places(run: Run, target: Array, dim: int, index: Array) -> Array:
    """Where `index` points along `dim`, as offsets into a C-ordered array of `target`'s shape."""
    coordinates = np.indices(index.shape)
    coordinates[dim] = 0
    places = np.empty(index.shape, np.intp)
    run(np.multiply, index, np.array(np.prod(target.shape[dim % target.ndim + 1 :], dtype=np.intp)), out=places)
    run(np.add, places, np.ravel_multi_index(tuple(coordinates), target.shape), out=places)
    return places


@kernel("gather")
def _gather(run: Run, out: Array, source: Array, dim: int, index: Array, _: bool) -> None:
    run(source.take, _flat_places(run, source, dim, index), None, out)


@kernel("scatter_add")
def _scatter_add(run: Run, out: Array, base: Array, dim: int, index: Array, source: Array) -> None:
    places, flat = _flat_places(run, out, dim, index).ravel(), out.reshape(-1, copy=False)
    run(np.copyto, out, base)
    run(lambda: np.add.at(flat, places, source.ravel()))


@kernel("cat", "cat.out")
def _cat(run: Run, out: Array, parts: list[Array], dim: int, *_: Any) -> None:
    run(np.concatenate, [part for part in parts if part.size], dim, out)


@kernel("stack")
def _stack(run: Run, out: Array, parts: list[Array], dim: int) -> None:
    run(np.concatenate, [np.expand_dims(part, dim) for part in parts], dim, out)
