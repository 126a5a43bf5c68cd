"""Running an update as a recorded graph, on SB3's own parameters and optimiser state."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import BaseBuffer

from ...workers.batches import each
from ...workers.graphs.record import Untraceable, record

MAX_RESULTS = 8


class FlatAdam:
    """Adam over one flat vector. The parameters and the optimiser's state become views of it, so they stay current."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.parameters: list[torch.Tensor] = optimizer.param_groups[0]["params"]
        states = [optimizer.state[parameter] for parameter in self.parameters]
        self._steps = torch.tensor([float(state.get("step", 0)) for state in states])
        self._weights, self.gradient, self._mean, self._square = (
            torch.zeros(sum(parameter.numel() for parameter in self.parameters)) for _ in range(4)
        )
        start = 0
        for parameter, state, step in zip(self.parameters, states, self._steps, strict=True):
            places = slice(start, start := start + parameter.numel())
            parameter.data = self._weights[places].view_as(parameter).copy_(parameter.data)
            for name, flat in (("exp_avg", self._mean), ("exp_avg_sq", self._square)):
                state[name] = flat[places].view_as(parameter).copy_(state.get(name, torch.zeros(())))
            state["step"] = step
        self._factors = torch.ones(2)
        self._counts, self._numbers = self._steps.numpy(), self._factors.numpy()
        self._settings = self._fixed_settings()

    @staticmethod
    def can_replace(optimizer: torch.optim.Optimizer) -> bool:
        group, *others = optimizer.param_groups
        is_plain = not (others or group.get("weight_decay") or group.get("amsgrad") or group.get("maximize"))
        is_trained = all(each.requires_grad and each.dtype == torch.float32 for each in group["params"])
        return type(optimizer) is torch.optim.Adam and is_plain and is_trained

    def is_current(self) -> bool:
        """False once something has loaded another state into the optimiser, or moved the parameters."""
        return self._settings == self._fixed_settings()

    def advance(self) -> None:
        """Call before each `apply`. It stays outside the graph, so that schedules are followed."""
        group = self.optimizer.param_groups[0]
        self._counts += 1
        first, second = (1 - beta ** float(self._counts[0]) for beta in group["betas"])
        self._numbers[:] = group["lr"] * math.sqrt(second) / first, group["eps"] * math.sqrt(second)

    def differentiate(self, loss: torch.Tensor, max_norm: torch.Tensor | None = None) -> torch.Tensor:
        """Set the gradient, and return its norm before clipping."""
        gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True, materialize_grads=True)
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self.gradient)
        norm = self.gradient.dot(self.gradient).sqrt()
        if max_norm is not None:
            self.gradient.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def apply(self) -> None:
        first, second = self.optimizer.param_groups[0]["betas"]
        step_size, epsilon = self._factors
        self._mean.mul_(first).add_(self.gradient, alpha=1 - first)
        self._square.mul_(second).add_(self.gradient.square().mul_(1 - second))
        self._weights.sub_((self._mean * step_size).div_(self._square.sqrt().add_(epsilon)))

    def _fixed_settings(self) -> tuple[Any, ...]:
        first = self.parameters[0]
        mean = self.optimizer.state[first].get("exp_avg")
        return first.data_ptr(), id(mean), self.optimizer.param_groups[0]["betas"]


class Tracer:
    """Keeps the flat optimisers of one model, and a recording of each function for each batch size."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.adams = [FlatAdam(optimizer) for optimizer in optimizers]
        # Why a function is run as it is, without the speed of a replay.
        self.obstacle: str | None = None
        self._recordings: dict[Any, tuple[Callable[[], None], Any, np.ndarray, np.ndarray]] = {}

    def run(
        self, function: Callable[..., Sequence[torch.Tensor]], batch: Any, numbers: Sequence[float], *flags: bool
    ) -> list[float]:
        """`function(batch, numbers, *flags)` on tensors, given a batch of arrays. Returns the scalars that it does."""
        key = (function.__name__, batch and len(batch.actions), flags)
        if key not in self._recordings:
            self._recordings[key] = self._record(function, batch, numbers, flags)
        replay, inputs, number_inputs, results = self._recordings[key]
        for ours, new in zip(inputs, batch or (), strict=True):
            if type(ours) is np.ndarray:
                ours[...] = new
            elif ours:
                each(np.copyto, ours, new)
        number_inputs[:] = numbers
        replay()
        return results.tolist()

    def _record(self, function: Any, batch: Any, numbers: Sequence[float], flags: tuple[bool, ...]) -> Any:
        inputs = [None if part is None else each(_own_copy, part) for part in batch or ()]
        tensors = batch and type(batch)(*(None if part is None else each(torch.from_numpy, part) for part in inputs))
        number_inputs, results = torch.tensor(numbers, dtype=torch.float32), torch.zeros(MAX_RESULTS)

        def update() -> None:
            if scalars := function(tensors, number_inputs.unbind(), *flags):
                results[: len(scalars)] = torch.stack([scalar.detach().reshape(()) for scalar in scalars])

        def vary() -> None:
            for part in inputs:
                if part is not None:
                    each(lambda array: np.copyto(array[: len(array) // 2], array[-1]), part)

        try:
            replay = record(update, vary, [results]).bind()
        except Untraceable as reason:
            replay, self.obstacle = update, str(reason)
        return replay, inputs, number_inputs.numpy(), results.numpy()


def _own_copy(array: np.ndarray) -> np.ndarray:
    return np.array(array, np.float32 if array.dtype == np.float64 else None, order="C")


@contextlib.contextmanager
def sampled_as_arrays(buffer: BaseBuffer) -> Iterator[None]:
    """SB3 still draws the minibatches, but does not spend time on making tensors of them."""
    buffer.to_torch = lambda array, copy=True: array  # pyright: ignore[reportAttributeAccessIssue]
    try:
        yield
    finally:
        del buffer.to_torch


class Traced:
    """For a learner with a traced twin of SB3's `train`. `tracer` is None while SB3's own is used."""

    tracer: Tracer | None = None
    policy: Any
    device: torch.device

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.policy.optimizer]

    def start_tracing(self) -> str | None:
        """Returns the reason, if SB3's own update stays."""
        if self.device.type != "cpu":
            return "the learner is not on the CPU"
        if any(parameter.dim() > 2 for parameter in self.policy.parameters()):
            return "convolutions gain nothing from tracing"
        if not all(map(FlatAdam.can_replace, self.optimizers())):
            return "the optimiser is not plain Adam over all the parameters"
        self.tracer = Tracer(self.optimizers())
        return None

    def current_tracer(self) -> Tracer | None:
        """A callback may have loaded parameters, frozen some or swapped the optimiser since the last update."""
        if self.tracer and not all(
            adam.optimizer is optimizer and adam.is_current() and FlatAdam.can_replace(optimizer)
            for adam, optimizer in zip(self.tracer.adams, self.optimizers(), strict=True)
        ):
            self.tracer = None
            self.start_tracing()
        return self.tracer
