"""Recording the operators that a torch function runs, its backward pass included."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..internals.torch_internals import OperatorMode, signature_of, unvalidated_distributions
from .attributes import Attributes, Untraceable
from .kernels import KERNELS, Kernel
from .replay import Call, Graph, Ref

_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READERS = (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__, torch.Tensor.__float__)
# These read the tensors in a list as numbers.
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor, torch.Tensor.new)
_TORCH_ONLY = (torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Recorder(OperatorMode):
    """The graph of the operators that run within it."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph([], {}, {}, {})
        self.before: dict[int, np.ndarray] = {}
        self.effects: list[bool] = []
        # Storages go by their address, so none may be freed and reused meanwhile.
        self._alive: list[torch.Tensor] = []
        # What the function has made from nothing is the same every time, so Python may look at it.
        self._constants: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:
            # A tensor made from Python data must be made anew at each replay, in case it is changed in place.
            func = torch.ops.aten.lift_fresh_copy.default
        kwargs, schema = kwargs or {}, signature_of(func)
        if func.namespace != "aten":
            raise Untraceable(f"it uses an unknown operator ({func})")
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        arguments = {each.name: self.refer(given.get(each.name, each.default_value)) for each in schema.arguments}
        inputs = {ref.storage for ref in Call("", arguments, []).refs()}
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        is_constant = inputs <= self._constants and not is_random
        if _DATA_DEPENDENT & set(func.tags) and not is_constant:
            raise Untraceable(f"it looks at its data in Python ({func})")
        result = func(*args, **kwargs)

        results = self.refer(result if isinstance(result, tuple | list) else [result], made=True)
        written = [ref for ref in results if isinstance(ref, Ref)]
        if is_constant:
            self._constants.update(ref.storage for ref in written)
        elif schema.is_mutable:
            self._constants -= inputs
        is_view = not schema.is_mutable and all(ref.storage in inputs for ref in written)
        if not is_view and torch.Tag.inplace_view not in func.tags:
            name = str(func).removeprefix("aten.")
            if name in KERNELS:
                arguments = {key: None if isinstance(value, _TORCH_ONLY) else value for key, value in arguments.items()}
            else:
                arguments = {key: arguments[key] for key in given}
            self.graph.calls.append(Call(name, arguments, results))
            self.effects.append(is_random or (schema.is_mutable and not written))
        return result

    def refer(self, value: Any, made: bool = False) -> Any:
        if isinstance(value, tuple | list):
            return [self.refer(item, made) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        self._alive.append(value)
        ref, storage = _ref(value), value.untyped_storage()
        if ref.storage not in self.graph.lasting and ref.storage not in self.graph.temporary:
            if made or not storage.nbytes():
                self.graph.temporary[ref.storage] = storage.nbytes()
            else:
                self.graph.lasting[ref.storage] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                self.before[ref.storage] = self.graph.lasting[ref.storage].copy()
        return ref

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards, the tensors that the function uses and torch's generator are as they were."""
        self.before = {storage: memory.copy() for storage, memory in self.graph.lasting.items()}
        try:
            with torch.random.fork_rng(devices=[]):
                yield
        finally:
            for storage, memory in self.graph.lasting.items():
                memory[:] = self.before[storage]


class _NoPeeking(TorchFunctionMode):
    """A guard against the functions that read a tensor without running an operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
        if func in _READERS or (func in _FROM_DATA and _holds_tensor(lists)):
            raise Untraceable("it looks at its data in Python")
        # torch's `one_hot` reads its input to check the range. The collector checks that instead.
        if func is torch.nn.functional.one_hot and (count := kwargs.get("num_classes", [*args, -1][1])) > 0:
            return (args[0].unsqueeze(-1) == torch.from_numpy(np.arange(count))).long()
        return func(*args, **kwargs)


def _holds_tensor(data: Any) -> bool:
    return any(map(_holds_tensor, data)) if isinstance(data, list | tuple) else isinstance(data, torch.Tensor)


def _ref(tensor: torch.Tensor) -> Ref:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Ref(
        tensor.untyped_storage().data_ptr(), int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), dtype
    )


def record(
    function: Callable[[], None],
    vary: Callable[[], None],
    outputs: Sequence[torch.Tensor],
    named: Mapping[str, torch.Tensor] = {},
    network: torch.nn.Module | None = None,
    kernels: Mapping[str, Kernel] = KERNELS,
) -> Graph:
    """Record a function that reads and writes tensors in place, without leaving a trace of having run it.

    As a last check, `vary` then changes the inputs, and a replay must write the same `outputs` as the function does.
    """
    recorder = _Recorder()
    graph = recorder.graph
    try:
        with _assigning_nothing(network or torch.nn.Module()), recorder.undone(), unvalidated_distributions():  # noqa: SIM117
            with _without_onednn(), _NoPeeking(), recorder:
                function()
        _drop_unused_calls(graph, recorder.effects)
        seen = []
        for run in (function, graph.bind(kernels=kernels)):
            with recorder.undone(), unvalidated_distributions():
                vary()
                run()
                seen.append([output.detach().numpy().copy() for output in outputs])
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(f"{type(error).__name__}: {error}") from error
    if not all(np.allclose(ours, theirs, rtol=1e-3, atol=1e-5) for theirs, ours in zip(*seen, strict=True)):
        raise Untraceable("a replay gives another result")

    used = {ref.storage for call in graph.calls for ref in call.refs()}
    graph.lasting = {storage: memory for storage, memory in graph.lasting.items() if storage in used}
    graph.named = {name: ref for name, tensor in named.items() if (ref := _ref(tensor)).storage in graph.lasting}
    return graph


def _drop_unused_calls(graph: Graph, effects: list[bool]) -> None:
    needed, kept = set(graph.lasting), []
    for call, has_effect in zip(reversed(graph.calls), reversed(effects), strict=True):
        if has_effect or any(ref and ref.storage in needed for ref in call.results):
            needed.update(ref.storage for ref in call.refs())
            kept.append(call)
    graph.calls = kept[::-1]


@contextlib.contextmanager
def _assigning_nothing(network: torch.nn.Module) -> Iterator[None]:
    """A replay would not count or assign in Python."""
    attributes = Attributes(network)
    try:
        yield
        if not attributes.are_unchanged():
            raise Untraceable("it assigns to its attributes")
    finally:
        attributes.restore()


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    """In oneDNN an LSTM is one operator, which has no kernel. Without, it is made of those that have."""
    backend: Any = torch.backends.mkldnn
    before, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = before
