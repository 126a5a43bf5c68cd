"""Running a learner's functions as recorded graphs, on SB3's own parameters and optimiser state."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer

from ...workers.batches import each
from ...workers.graphs.large import LARGE_KERNELS, LargeLinears
from ...workers.graphs.record import Untraceable, record
from .optimizers import FlatOptimizer

Function = Callable[..., Sequence[torch.Tensor]]


class _Recording(NamedTuple):
    replay: Callable[[], None]
    batch: list[Any]
    numbers: np.ndarray
    results: np.ndarray


class Tracer:
    """The flat optimisers of one model, and a recording of each function for each batch size."""

    def __init__(self, optimizers: Sequence[FlatOptimizer], obstacle: str | None) -> None:
        self.optimizers = optimizers
        # Why a function is run as it is, without the speed of a replay.
        self.obstacle = obstacle
        self._recordings: dict[Any, _Recording] = {}

    def run(
        self, function: Function, batch: Any = None, numbers: Sequence[float] = (), *flags: bool, size: int = 8
    ) -> np.ndarray:
        """`function(batch, numbers, *flags)` on tensors, given a named tuple of arrays that has `actions`.

        `numbers` may change from call to call. The result holds up to `size` values of the tensors that the
        function returns, end to end, until the next call.
        """
        key = (function.__name__, batch and len(batch.actions), flags)
        if key not in self._recordings:
            self._recordings[key] = self._record(function, batch, numbers, flags, size)
        recording = self._recordings[key]
        for ours, new in zip(recording.batch, batch or (), strict=True):
            if type(ours) is np.ndarray:
                ours[...] = new
            elif ours:
                each(np.copyto, ours, new)
        recording.numbers[:] = numbers
        recording.replay()
        return recording.results

    def descend(self, which: int, loss: torch.Tensor, max_norm: torch.Tensor | None = None) -> torch.Tensor:
        """Within a function: one step of an optimiser. Returns the gradient's norm, by which a recording is checked."""
        norm = self.optimizers[which].differentiate(loss, max_norm)
        self.optimizers[which].apply()
        return norm

    def _record(self, function: Function, batch: Any, numbers: Sequence[float], flags: Any, size: int) -> _Recording:
        arrays = [None if part is None else each(_own_copy, part) for part in batch or ()]
        tensors = batch and type(batch)(*(None if part is None else each(torch.from_numpy, part) for part in arrays))
        inputs, results = torch.tensor(numbers, dtype=torch.float32), torch.zeros(size)

        def compute() -> None:
            if parts := [part.detach().reshape(-1) for part in function(tensors, inputs.unbind(), *flags)]:
                torch.cat(parts, out=results[: sum(map(len, parts))])

        def in_torch() -> None:
            with LargeLinears():
                compute()

        def vary() -> None:
            for part in arrays:
                if part is not None:
                    each(lambda array: np.copyto(array[: len(array) // 2], array[-1]), part)

        try:
            replay = in_torch if self.obstacle else record(compute, vary, [results]).bind(kernels=LARGE_KERNELS)
        except Untraceable as reason:
            replay, self.obstacle = in_torch, f"the policy cannot be traced: {reason}"
        return _Recording(replay, arrays, inputs.numpy(), results.numpy())


def _own_copy(array: np.ndarray) -> np.ndarray:
    return np.array(array, np.float32 if array.dtype == np.float64 else None)


@contextlib.contextmanager
def sampled_as_arrays(buffer: BaseBuffer) -> Iterator[None]:
    """SB3 still draws the minibatches, but does not spend time on making tensors of them."""
    buffer.to_torch = lambda array, copy=True: array  # pyright: ignore[reportAttributeAccessIssue]
    try:
        yield
    finally:
        del buffer.to_torch


class Traced(BaseAlgorithm):
    """A learner with a traced twin of SB3's `train`. `tracer` is None while SB3's own is used."""

    tracer: Tracer | None = None

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.policy.optimizer]

    def start_tracing(self) -> str | None:
        """Returns the reason, if SB3's own update stays."""
        self.tracer = None
        if self.device.type != "cpu":
            return "the learner is not on the CPU"
        pairs = [(flat, each) for each in self.optimizers() if (flat := FlatOptimizer.class_for(each))]
        if len(pairs) < len(self.optimizers()):
            return "the optimiser is not plain Adam or RMSprop over all the parameters"
        convolves = any(parameter.dim() > 2 for parameter in self.policy.parameters())
        obstacle = "convolutions gain nothing from a replay" if convolves else None
        self.tracer = Tracer([flat(optimizer) for flat, optimizer in pairs], obstacle)
        return None

    def current_tracer(self) -> Tracer | None:
        """A callback may have loaded parameters, frozen some or swapped the optimiser since the last call."""
        if self.tracer and not all(map(FlatOptimizer.stands_for, self.tracer.optimizers, self.optimizers())):
            self.start_tracing()
        return self.tracer

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "tracer"]
