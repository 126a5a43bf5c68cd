"""Running a learner's functions as recorded graphs, on SB3's own parameters and optimiser state."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.policies import BasePolicy

from ...workers.batches import each
from ...workers.graphs.attributes import Attributes, Untraceable
from ...workers.graphs.large import LARGE_KERNELS, LargeLinears
from ...workers.graphs.record import record
from ...workers.policies.probing import has_only_stock_layers
from .optimizers import Optimizer, PlainOptimizer, flat_class

Function = Callable[..., Sequence[torch.Tensor]]


class _Recording(NamedTuple):
    """A function to call, and the arrays that it reads and writes."""

    replay: Callable[[], None]
    batch: list[Any]
    numbers: np.ndarray
    results: np.ndarray


class Tracer:
    """The optimisers of one policy, and a recording of each function for each batch size."""

    optimizers: list[Optimizer]
    # Why the functions are run as they are, without the speed of a replay.
    obstacle: str | None = None

    def __init__(self, policy: BasePolicy, optimizers: list[torch.optim.Optimizer], obstacle: str | None) -> None:
        self._policy, self._recordings = policy, dict[Any, _Recording]()
        self._theirs = optimizers
        if obstacle:
            self._stop_replaying(obstacle)
            return
        self.optimizers = [flat(optimizer) for optimizer in optimizers if (flat := flat_class(optimizer))]
        try:
            self._attributes = Attributes(policy)
        except Untraceable as reason:
            self._stop_replaying(f"the policy cannot be traced: {reason}")

    def stands_for(self, optimizers: list[torch.optim.Optimizer]) -> bool:
        pairs = zip(self.optimizers, optimizers, strict=True)
        return all(ours.stands_for(theirs) for ours, theirs in pairs) and bool(
            self.obstacle or self._attributes.are_unchanged()
        )

    def run(
        self,
        function: Function,
        batch: Any = None,
        numbers: Sequence[float] = (),
        *flags: bool,
        size: int = 8,
        is_update: bool = True,
    ) -> np.ndarray:
        """`function(batch, numbers, *flags)` on tensors, given a named tuple of arrays that has `actions`.

        `numbers` may change from call to call. The result holds up to `size` values of the tensors that the
        function returns, end to end, until the next call. The policy is in training mode if it `is_update`.
        """
        key = (function.__name__, batch and len(batch.actions), flags)
        if key not in self._recordings:
            self._recordings[key] = self._record(function, batch, numbers, flags, size, is_update)
        recording = self._recordings[key]
        for ours, new in zip(recording.batch, batch or (), strict=True):
            if ours is not None:
                each(_copy_into, ours, new)
        recording.numbers[:] = numbers
        for optimizer in self.optimizers:
            optimizer.follow_schedule()
        recording.replay()
        return recording.results

    def descend(self, which: int, loss: torch.Tensor, max_norm: torch.Tensor | None = None) -> torch.Tensor:
        """Within a function: one step of an optimiser. Returns what its `differentiate` does."""
        norm = self.optimizers[which].differentiate(loss, max_norm)
        self.optimizers[which].apply()
        return norm

    def _stop_replaying(self, obstacle: str) -> None:
        self.optimizers = list(map(PlainOptimizer, self._theirs))
        self.obstacle = obstacle
        self._recordings.clear()

    def _record(
        self, function: Function, batch: Any, numbers: Sequence[float], flags: Any, size: int, is_update: bool
    ) -> _Recording:
        # A layer of the user's may count on the usual layout, as `view` does.
        own_copy = functools.partial(_own_copy, is_layout_free=has_only_stock_layers(self._policy))
        arrays = [None if part is None else each(own_copy, part) for part in batch or ()]
        tensors = batch and type(batch)(*(None if part is None else each(torch.from_numpy, part) for part in arrays))
        inputs, results = torch.tensor(numbers, dtype=torch.float32), torch.zeros(size)

        def compute() -> None:
            if self._policy.training != is_update:
                self._policy.set_training_mode(is_update)
            if parts := [part.detach().reshape(-1) for part in function(tensors, inputs.unbind(), *flags)]:
                torch.cat(parts, out=results[: sum(map(len, parts))])

        def in_torch() -> None:
            with LargeLinears():
                compute()

        def vary() -> None:
            for part in arrays:
                if part is not None:
                    each(lambda array: np.copyto(array[: len(array) // 2], array[-1]), part)

        replay = in_torch
        if not self.obstacle:
            try:
                graph = record(compute, vary, [results], network=self._policy, kernels=LARGE_KERNELS)
                replay = graph.bind(kernels=LARGE_KERNELS)
            except Untraceable as reason:
                self._stop_replaying(f"the policy cannot be traced: {reason}")
        return _Recording(replay, arrays, inputs.numpy(), results.numpy())


def _own_copy(part: Any, is_layout_free: bool) -> np.ndarray:
    array = np.asarray(part)
    if is_layout_free and _is_images(array):
        # With each pixel's channels side by side, the first convolution's gradient takes a third of the time.
        return array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    return np.array(array, np.float32 if array.dtype == np.float64 else None)


def _copy_into(ours: np.ndarray, new: Any) -> None:
    if _is_images(ours):
        # NumPy is several times slower from one layout to the other.
        torch.from_numpy(ours).copy_(torch.as_tensor(new))
    else:
        ours[...] = new


def _is_images(array: np.ndarray) -> bool:
    return array.ndim == 4 and array.dtype == np.uint8


@contextlib.contextmanager
def sampled_as_arrays(buffer: BaseBuffer) -> Iterator[None]:
    """SB3 still draws the minibatches, but does not spend time on making tensors of them."""
    if isinstance(buffer, HerReplayBuffer):
        # It joins its real and its made-up samples as tensors.
        yield
        return
    buffer.to_torch = lambda array, copy=True: array  # pyright: ignore[reportAttributeAccessIssue]
    try:
        yield
    finally:
        del buffer.to_torch
