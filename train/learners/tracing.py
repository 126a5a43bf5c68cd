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
from ...workers.graphs.snapshot import Snapshot
from .optimizers import Optimizer, PlainOptimizer, flat_class

Function = Callable[..., Sequence[torch.Tensor]]

# A recording costs as much as dozens of updates, so a policy that keeps being changed goes without.
MAX_RECORDINGS = 10


class _Recording(NamedTuple):
    replay: Callable[[], None]
    batch: list[Any]
    numbers: np.ndarray
    results: np.ndarray


class Tracer:
    """The optimisers of one policy, and a recording of each function for each batch size."""

    optimizers: list[Optimizer]
    # Why the functions are run as they are, without the speed of a replay.
    obstacle: str | None = None

    def __init__(self, policy: torch.nn.Module, optimizers: list[torch.optim.Optimizer], obstacle: str | None) -> None:
        self._policy, self._recordings = policy, dict[Any, _Recording]()
        self._theirs = optimizers
        if obstacle:
            self._stop_replaying(obstacle)
        else:
            self.optimizers = [flat(optimizer) for optimizer in optimizers if (flat := flat_class(optimizer))]

    def watch(self) -> None:
        """Note the network's Python state, which `stands_for` compares with."""
        try:
            self._snapshot = Snapshot(self._policy)
        except Exception as error:
            self._stop_replaying(f"the policy cannot be traced: {type(error).__name__}: {error}")
        else:
            if self._snapshot.is_large:
                self._stop_replaying("the network holds too much Python state to watch for a callback's changes")

    def stands_for(self, optimizers: list[torch.optim.Optimizer]) -> bool:
        pairs = zip(self.optimizers, optimizers, strict=True)
        return all(ours.stands_for(theirs) for ours, theirs in pairs) and bool(self.obstacle or self._snapshot.holds())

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

        replay = in_torch
        if not self.obstacle:
            try:
                graph = record(compute, vary, [results], network=self._policy, kernels=LARGE_KERNELS)
                replay = graph.bind(kernels=LARGE_KERNELS)
            except Untraceable as reason:
                self._stop_replaying(f"the policy cannot be traced: {reason}")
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
    why_untraced = "traced=false"
    _recordings_begun = 0

    @property
    def may_be_changed(self) -> bool:
        """Whether anybody's code runs between the updates. If not, checking for changes is wasted time."""
        return True

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.policy.optimizer]

    def start_tracing(self) -> None:
        self.tracer, optimizers, obstacle = None, self.optimizers(), None
        trained = [parameter for optimizer in optimizers for parameter in optimizer.param_groups[0]["params"]]
        self._recordings_begun += 1
        if any(parameter.dim() > 2 for parameter in trained):
            obstacle = "the network has convolutions"
        elif any(len({float(state["step"]) for state in each.state.values() if state}) > 1 for each in optimizers):
            obstacle = "some parameters have missed updates"
        elif self._recordings_begun > MAX_RECORDINGS:
            obstacle = "a callback keeps changing the policy"
        if self.device.type != "cpu":
            self.why_untraced = "the learner is not on the CPU"
        elif not all(map(flat_class, optimizers)):
            self.why_untraced = "the optimiser is not plain Adam or RMSprop over all the parameters"
        elif len(set(trained)) < len(trained):
            self.why_untraced = "two optimisers share parameters"
        else:
            self.tracer = Tracer(self.policy, optimizers, obstacle)
            if self.may_be_changed and not obstacle:
                self.tracer.watch()

    def current_tracer(self) -> Tracer | None:
        """A callback may have changed the policy or an optimiser since the last call."""
        if self.tracer and self.may_be_changed and not self.tracer.stands_for(self.optimizers()):
            self.start_tracing()
        return self.tracer

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "tracer", "why_untraced", "_recordings_begun"]
