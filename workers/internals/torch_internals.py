"""Every name of torch's that Gymwire uses and that torch does not promise to keep."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as layers
from torch.utils._python_dispatch import TorchDispatchMode

# Sees each operator that runs within it, those of a backward pass too.
OperatorMode = TorchDispatchMode
# The hooks that run for every layer in the process.
GLOBAL_HOOKS = (
    layers._global_forward_pre_hooks,
    layers._global_forward_hooks,
    layers._global_backward_pre_hooks,
    layers._global_backward_hooks,
)


def signature_of(operator: Any) -> Any:
    """It has `arguments`, each with a `name` and a `default_value`, and `is_mutable`."""
    return operator._schema


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def registered_parts(layer: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A layer's own parameters, buffers and layers. Torch's public methods leave out those that are None."""
    return dict(layer._parameters.items()), dict(layer._buffers.items()), dict(layer._modules.items())


@contextlib.contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """torch's checks of a distribution's arguments branch on the data, and refuse what unused rows may give."""
    distribution = torch.distributions.Distribution
    before = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(before)


def adam_step(tensors: list[torch.Tensor], step: torch.Tensor, rate: torch.Tensor, group: dict[str, Any]) -> None:
    """Adam's step as one operator, on the weights, their gradient and the two running means."""
    beta1, beta2 = group["betas"]
    settings = {"beta1": beta1, "beta2": beta2, "eps": group["eps"], "weight_decay": 0}
    torch.ops.aten._fused_adam_(
        *([tensor] for tensor in tensors), [], [step], lr=rate, **settings, amsgrad=False, maximize=False
    )


def onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def import_what_optimisers_need() -> None:
    """torch would import it with the first optimiser, which takes a second."""
    importlib.import_module("torch._dynamo")


def add_summary(writer: Any, summary: Any, step: int) -> None:
    """Write a TensorBoard summary of any number of values as one event."""
    writer._get_file_writer().add_summary(summary, step)
