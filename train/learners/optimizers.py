"""Adam and RMSprop over one flat vector, so that a step takes a few operators and not a dozen per layer."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch

# Options of torch's optimisers that the flat ones do not have.
_EXTRAS = ("weight_decay", "amsgrad", "maximize", "momentum", "centered", "fused", "capturable")
# Those that a recording holds as constants.
_CONSTANTS = ("betas", "alpha", "eps")


class FlatOptimizer(ABC):
    """The parameters and the optimiser's state become views of the flat vectors, so SB3 always sees current ones."""

    STATE: ClassVar[tuple[str, ...]]

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._parameters: list[torch.Tensor] = self._group["params"]
        states = [optimizer.state[parameter] for parameter in self._parameters]
        steps = torch.tensor([float(state.get("step", 0)) for state in states])
        size = sum(parameter.numel() for parameter in self._parameters)
        self._weights, self._gradient = torch.zeros(size), torch.zeros(size)
        self._state = {name: torch.zeros(size) for name in self.STATE}
        start = 0
        for parameter, state, step in zip(self._parameters, states, steps, strict=True):
            places = slice(start, start := start + parameter.numel())
            parameter.data = self._weights[places].view_as(parameter).copy_(parameter.data)
            for name, flat in self._state.items():
                state[name] = flat[places].view_as(parameter).copy_(state.get(name, torch.zeros(())))
            state["step"] = step
        self._step, self._rate = steps[0], torch.zeros(())
        self._steps, self._rate_value = steps.numpy(), self._rate.numpy()
        self._identity = self._identify()

    @staticmethod
    def class_for(optimizer: torch.optim.Optimizer) -> "type[FlatOptimizer] | None":
        group, *others = optimizer.param_groups
        is_trained = all(each.requires_grad and each.dtype == torch.float32 for each in group["params"])
        if others or any(map(group.get, _EXTRAS)) or not is_trained:
            return None
        classes: dict[type, type[FlatOptimizer]] = {torch.optim.Adam: FlatAdam, torch.optim.RMSprop: FlatRMSprop}
        return classes.get(type(optimizer))

    def stands_for(self, optimizer: torch.optim.Optimizer) -> bool:
        """False once something has loaded another state into the optimiser, changed it or moved the parameters."""
        return optimizer is self.optimizer and self._identity == self._identify() and bool(self.class_for(optimizer))

    def advance(self) -> None:
        """Call before each `apply`. It stays outside the graph, so that schedules are followed."""
        self._steps += 1
        self._rate_value[...] = self._group["lr"]

    def differentiate(self, loss: torch.Tensor, max_norm: torch.Tensor | None = None) -> torch.Tensor:
        """Set the gradient, and return its norm before clipping."""
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True, materialize_grads=True)
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self._gradient)
        norm = self._gradient.dot(self._gradient).sqrt()
        if max_norm is not None:
            self._gradient.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    @abstractmethod
    def apply(self) -> None: ...

    @property
    def _group(self) -> dict[str, Any]:
        return self.optimizer.param_groups[0]

    def _identify(self) -> tuple[Any, ...]:
        first = self._parameters[0]
        state = self.optimizer.state[first].get(self.STATE[0])
        return first.data_ptr(), state is not None and state.data_ptr(), *map(self._group.get, _CONSTANTS)


class FlatAdam(FlatOptimizer):
    STATE = ("exp_avg", "exp_avg_sq")

    def apply(self) -> None:
        mean, squares = self._state.values()
        tensors = [self._weights], [self._gradient], [mean], [squares], [], [self._step]
        settings = dict(zip(("beta1", "beta2"), self._group["betas"], strict=True), eps=self._group["eps"])
        torch._fused_adam_(*tensors, lr=self._rate, **settings, weight_decay=0, amsgrad=False, maximize=False)


class FlatRMSprop(FlatOptimizer):
    STATE = ("square_avg",)

    def apply(self) -> None:
        squares, decay = self._state["square_avg"], self._group["alpha"]
        squares.mul_(decay).add_(self._gradient.square().mul_(1 - decay))
        self._weights.sub_((self._gradient * self._rate).div_(squares.sqrt().add_(self._group["eps"])))
