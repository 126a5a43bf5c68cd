"""An optimiser's step in two halves: as SB3 takes it, or over one flat vector, which a graph can record."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from ...workers.graphs.attributes import Untraceable
from ...workers.internals.torch_internals import adam_step

# Options of torch's optimisers that the flat ones do not have.
_EXTRAS = ("weight_decay", "amsgrad", "maximize", "momentum", "centered", "fused", "capturable")
# Those that a recording holds as constants.
_CONSTANTS = ("betas", "alpha", "eps")


class Optimizer(ABC):
    """A stand-in for one of torch's optimisers that has a flat class, and keeps its state current."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._parameters: list[torch.Tensor] = self._group["params"]

    def stands_for(self, optimizer: torch.optim.Optimizer) -> bool:
        """False once something has swapped or changed the optimiser."""
        is_ours = optimizer is self.optimizer and self._group["params"] is self._parameters
        return is_ours and bool(flat_class(optimizer))

    def follow_schedule(self) -> None:  # noqa: B027
        """Call it outside the graph."""

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """What is computed meanwhile spends no time on the gradient of these parameters."""
        try:
            for parameter in self._parameters:
                parameter.requires_grad_(False)
            yield
        finally:
            for parameter in self._parameters:
                parameter.requires_grad_(True)

    @abstractmethod
    def differentiate(self, loss: torch.Tensor, max_norm: torch.Tensor | None = None) -> torch.Tensor:
        """Set the gradient. Returns a number to check a recording by: if flat, the norm before clipping."""

    @abstractmethod
    def apply(self) -> None: ...

    @property
    def _group(self) -> dict[str, Any]:
        return self.optimizer.param_groups[0]


class PlainOptimizer(Optimizer):
    """The optimiser's own step. Unlike a flat one, it skips a parameter that the minibatch did not use."""

    def differentiate(self, loss: torch.Tensor, max_norm: torch.Tensor | None = None) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss.backward()
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters, float(max_norm))
        return loss

    def apply(self) -> None:
        # The fused step pairs values by their place in memory.
        fuses = all(map(self._is_in_one_layout, self._parameters))
        # Only for the step, so that checkpoints stay as SB3 writes them.
        self.optimizer.param_groups[0], group = self._group | {"fused": fuses}, self._group
        try:
            self.optimizer.step()
        finally:
            self.optimizer.param_groups[0] = group

    def _is_in_one_layout(self, parameter: torch.Tensor) -> bool:
        tensors = (parameter.grad, *self.optimizer.state.get(parameter, {}).values())
        return all(each.stride() in ((), parameter.stride()) for each in tensors if each is not None)


class FlatOptimizer(Optimizer):
    """A step over flat vectors, of which the parameters, their gradients and the optimiser's state become views."""

    STATE: ClassVar[tuple[str, ...]]

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)
        states = [optimizer.state[parameter] for parameter in self._parameters]
        self._steps = torch.tensor([float(state.get("step", 0)) for state in states])
        size = sum(parameter.numel() for parameter in self._parameters)
        self._weights, self._gradient = torch.zeros(size), torch.zeros(size)
        self._state = {name: torch.zeros(size) for name in self.STATE}
        start = 0
        for parameter, state, step in zip(self._parameters, states, self._steps, strict=True):
            places = slice(start, start := start + parameter.numel())
            parameter.data = self._weights[places].view_as(parameter).copy_(parameter.data)
            parameter.grad = self._gradient[places].view_as(parameter)
            for name, flat in self._state.items():
                state[name] = flat[places].view_as(parameter).copy_(state.get(name, torch.zeros(())))
            state["step"] = step
        self._rate = torch.zeros(())
        # The same memory, and quicker to write.
        self._rate_array = self._rate.numpy()
        self._identity = self._identify()

    def stands_for(self, optimizer: torch.optim.Optimizer) -> bool:
        return super().stands_for(optimizer) and self._identity == self._identify()

    def follow_schedule(self) -> None:
        self._rate_array[...] = self._group["lr"]

    def differentiate(self, loss: torch.Tensor, max_norm: torch.Tensor | None = None) -> torch.Tensor:
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        if any(gradient is None for gradient in gradients):
            raise Untraceable("it does not use all its parameters")
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self._gradient)
        norm = self._gradient.dot(self._gradient).sqrt()
        if max_norm is not None:
            self._gradient.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def _identify(self) -> tuple[Any, ...]:
        states = [self.optimizer.state.get(parameter, {}).get(self.STATE[0]) for parameter in self._parameters]
        return [state is not None and state.data_ptr() for state in states], *map(self._group.get, _CONSTANTS)


class FlatAdam(FlatOptimizer):
    """Adam over flat vectors."""

    STATE = ("exp_avg", "exp_avg_sq")

    def apply(self) -> None:
        tensors = [self._weights, self._gradient, *self._state.values()]
        adam_step(tensors, self._steps.add_(1)[0], self._rate, self._group)


class FlatRMSprop(FlatOptimizer):
    """RMSprop over flat vectors."""

    STATE = ("square_avg",)

    def apply(self) -> None:
        squares, decay = self._state["square_avg"], self._group["alpha"]
        self._steps.add_(1)
        squares.mul_(decay).add_(self._gradient.square().mul_(1 - decay))
        self._weights.sub_((self._gradient * self._rate).div_(squares.sqrt().add_(self._group["eps"])))


def flat_class(optimizer: torch.optim.Optimizer) -> type[FlatOptimizer] | None:
    group, *others = optimizer.param_groups
    is_trained = all(each.requires_grad and each.dtype == torch.float32 for each in group["params"])
    if others or any(map(group.get, _EXTRAS)) or not is_trained:
        return None
    classes: dict[type, type[FlatOptimizer]] = {torch.optim.Adam: FlatAdam, torch.optim.RMSprop: FlatRMSprop}
    return classes.get(type(optimizer))
