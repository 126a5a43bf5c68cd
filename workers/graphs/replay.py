"""A recorded graph, and binding it to buffers."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .kernels import KERNELS, Kernel


@dataclass(frozen=True)
class Ref:
    """A tensor, as a place in a storage. Views need no operator of their own: they are just other Refs."""

    storage: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    def within(self, memory: np.ndarray) -> np.ndarray:
        size = np.dtype(self.dtype).itemsize
        return np.ndarray(self.shape, self.dtype, memory, self.offset * size, [step * size for step in self.strides])


@dataclass
class Call:
    """One run of an operator."""

    operator: str
    arguments: dict[str, Any]
    results: list[Ref | None]

    def refs(self) -> Iterator[Ref]:
        for value in (*self.arguments.values(), self.results):
            yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, Ref))


@dataclass
class Graph:
    """A recording: the calls that a function made, and the memory that they used."""

    calls: list[Call]
    # The bytes of each tensor that existed beforehand, shared with that tensor until the graph is pickled.
    lasting: dict[int, np.ndarray]
    # The size of each storage that the function itself made.
    temporary: dict[int, int]
    # Those of the tensors named at recording that the function used.
    named: dict[str, Ref]

    def array(self, name: str) -> np.ndarray:
        return self.named[name].within(self.lasting[self.named[name].storage])

    def bind(
        self, replacements: Mapping[str, np.ndarray] = {}, kernels: Mapping[str, Kernel] = KERNELS
    ) -> Callable[[], None]:
        """A function that repeats the recorded calls. Contiguous `replacements` stand in for named tensors."""
        memory = dict(self.lasting)
        for name in replacements.keys() & self.named.keys():
            memory[self.named[name].storage] = replacements[name].reshape(-1, copy=False).view(np.uint8)
        steps: list[Callable[[], Any]] = []

        def run(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
            steps.append(functools.partial(function, *arguments, **keywords))

        def resolve(value: Any) -> Any:
            if isinstance(value, list):
                return [resolve(item) for item in value]
            return value.within(memory[value.storage]) if isinstance(value, Ref) else value

        last_use = {ref.storage: at for at, call in enumerate(self.calls) for ref in call.refs()}
        # Buffers are reused as soon as they are free, which keeps the working set in the CPU's cache.
        free: dict[int, list[np.ndarray]] = defaultdict(list)
        for at, call in enumerate(self.calls):
            storages = sorted({ref.storage for ref in call.refs()} & self.temporary.keys())
            for storage in storages:
                if storage not in memory:
                    size = self.temporary[storage]
                    memory[storage] = free[size].pop() if free[size] else _aligned(size)
            arguments = {name: resolve(value) for name, value in call.arguments.items()}
            if call.operator in kernels:
                kernels[call.operator](run, resolve(call.results[0]), *arguments.values())
            else:
                run(_in_torch(call.operator, arguments, resolve(call.results)))
            for storage in storages:
                if last_use[storage] == at:
                    free[self.temporary[storage]].append(memory[storage])

        # torch does not warn about overflow or NaN either.
        @np.errstate(all="ignore")
        def replay() -> None:
            for step in steps:
                step()

        return replay


def _aligned(size: int) -> np.ndarray:
    """Bytes that start on a cache line."""
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size]


def _in_torch(name: str, arguments: dict[str, Any], results: list[np.ndarray | None]) -> Callable[[], None]:
    """An operator that has no kernel, run by torch on the same memory."""
    import torch

    def share(value: Any) -> Any:
        if isinstance(value, list):
            return [share(item) for item in value]
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload)
    keywords, targets = {key: share(value) for key, value in arguments.items()}, share(results)

    def call() -> None:
        outputs = operator(**keywords)
        for target, output in zip(targets, outputs if isinstance(outputs, tuple | list) else [outputs], strict=False):
            if target is not None:
                target.copy_(output)

    return call
