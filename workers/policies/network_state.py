"""All the data that a network holds, not only its parameters and buffers, in a form that needs no pickle."""

import contextlib
import random
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.running_mean_std import RunningMeanStd

from ...envs.errors import GymwireError
from ..internals.torch_internals import registered_parts
from ..libraries import is_stock

# Code, and objects of other libraries. They stay as the constructor makes them.
_AS_BUILT = {"kind": "as built"}
_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
_OF_EVERY_MODULE = vars(torch.nn.Module()).keys()
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "deque": deque}
_NUMPY_TYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_NUMPY_TYPES += (torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128)
# How each kind of random generator gives and takes its state.
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda rng: rng.bit_generator.state, lambda rng, to: setattr(rng.bit_generator, "state", to)),
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
}
_BUILT_TEXTS = weakref.WeakKeyDictionary[Any, Mapping[str, str]]()


class ObjectState(NamedTuple):
    """The data of an object.

    `tree` is JSON, and names each tensor and array by its path, such as `features_extractor.matrix`.
    """

    tree: Any
    arrays: dict[str, Any]
    # The paths of what could not be described.
    unknown: tuple[str, ...] = ()
    texts: Mapping[str, str] = {}

    def in_numpy(self) -> ObjectState:
        return ObjectState(self.tree, {path: as_array(part) for path, part in self.arrays.items()})


def note_as_built(network: torch.nn.Module) -> None:
    """Text that the constructor has set stays as each machine's own sets it, since it may be a path or a device."""
    _BUILT_TEXTS[network] = state_of(network).texts


def as_array(part: Any) -> np.ndarray:
    return part.numpy(force=True) if isinstance(part, torch.Tensor) else part


def state_of(
    holder: Any, left_out: Container[int] = (), is_secret: Callable[[Any], bool] = lambda _: False
) -> ObjectState:
    """What the attributes hold, through layers, containers and the user's own objects. `left_out` has ids."""
    arrays, seen, unknown = dict[str, Any](), dict[int, Any](), list[str]()
    texts, built_texts = dict[str, str](), _built_texts(holder)

    def describe(value: Any, path: str) -> Any:
        if type(value) in (bool, int, float, str, type(None)):
            if type(value) is str:
                texts[path] = value
                if built_texts.get(path) == value:
                    return {"kind": "built text", "path": path}
            return _AS_BUILT if is_secret(value) else value
        if id(value) in left_out:
            return _AS_BUILT
        if id(value) in seen:
            return {"kind": "same", "as": seen[id(value)][0]}
        # The value is kept, so that its id is not used again.
        seen[id(value)] = path, value
        return {**describe_new(value, path), "path": path}

    def describe_new(value: Any, path: str) -> dict[str, Any]:
        kind = type(value)
        if isinstance(value, Enum):
            return {"kind": "enum", "name": value.name}
        if _is_numeric(value):
            arrays[path] = value
            return {"kind": "tensor" if isinstance(value, torch.Tensor) else "array"}
        if kind in _GENERATORS:
            return {"kind": "generator", "state": describe(_GENERATORS[kind][0](value), f"{path}.state")}
        if _SEQUENCES.get(kind.__name__) is kind:
            return {"kind": kind.__name__, "items": [describe(item, f"{path}[{at}]") for at, item in enumerate(value)]}
        if isinstance(value, dict) and all(type(key) in (str, int) and not is_secret(key) for key in value):
            return {"kind": "dict", "items": [[key, describe(item, f"{path}[{key!r}]")] for key, item in value.items()]}
        if value is holder or _holds_data(value):
            prefix = f"{path}." if path else ""
            attributes = {name: describe(item, prefix + name) for name, item in _attributes(value).items()}
            return {"kind": "object", "attributes": attributes}
        unknown.append(path)
        return _AS_BUILT

    return ObjectState(describe(holder, ""), arrays, tuple(unknown), texts)


def restore_state(holder: Any, state: ObjectState) -> None:
    """Into an object that was built as the described one was. Tensors and containers are changed in place."""
    made = dict[str, Any]()

    def revive(node: Any, old: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node["kind"] == "same":
            return made.get(node["as"], old)
        new = revive_new(node, old)
        if node["kind"] != "as built":
            made[node["path"]] = new
        return new

    def revive_new(node: dict[str, Any], old: Any) -> Any:
        match node:
            case {"kind": "tensor" | "array" as kind, "path": path}:
                return _filled(old, as_array(state.arrays[path]), kind)
            case {"kind": "built text", "path": path}:
                return _built_texts(holder).get(path, old)
            case {"kind": "enum", "name": name} if isinstance(old, Enum):
                return type(old).__members__.get(name, old)
            case {"kind": "generator", "state": inner} if type(old) in _GENERATORS:
                _GENERATORS[type(old)][1](old, revive(inner, None))
            case {"kind": "dict", "items": items}:
                new: Any = old if isinstance(old, dict) else {}
                values = {key: revive(item, new.get(key)) for key, item in items}
                new.clear()
                new.update(values)
                return new
            case {"kind": kind, "items": items}:
                olds = list(old) if type(old) is _SEQUENCES[kind] else []
                return _refilled(
                    old, kind, [revive(item, olds[at] if at < len(olds) else None) for at, item in enumerate(items)]
                )
            case {"kind": "object", "attributes": attributes} if old is holder or _holds_data(old):
                present = _attributes(old)
                for name, item in attributes.items():
                    if (new := revive(item, present.get(name))) is not present.get(name) or (
                        item is None and name not in present
                    ):
                        _assign(old, name, new)
        return old

    revive(state.tree, holder)


@contextlib.contextmanager
def preserved(network: torch.nn.Module) -> Iterator[None]:
    """Whatever running the network does to its own data meanwhile is undone, such as advancing its own generator."""
    parameters = set(map(id, network.parameters()))
    tree, arrays, *_ = state_of(network, parameters).in_numpy()
    before = ObjectState(tree, {path: array.copy() for path, array in arrays.items()})
    try:
        yield
        if set(map(id, network.parameters())) != parameters:
            raise GymwireError(
                "The network makes a layer while it runs, which no optimiser trains and no saved policy has a place "
                "for. Make it in the constructor."
            )
    finally:
        after = state_of(network, parameters).in_numpy()
        if after.tree != tree or not all(
            np.array_equal(array, after.arrays[path], equal_nan=True) for path, array in before.arrays.items()
        ):
            restore_state(network, before)


def _built_texts(holder: Any) -> Mapping[str, str]:
    return _BUILT_TEXTS.get(holder, {}) if isinstance(holder, torch.nn.Module) else {}


def _is_numeric(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and value.dtype in _NUMPY_TYPES and not torch.nn.parameter.is_lazy(value)
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"


def _holds_data(value: Any) -> bool:
    if isinstance(value, torch.nn.Module | SimpleNamespace | RunningMeanStd):
        return True
    is_collaborator = isinstance(value, BaseAlgorithm | BaseCallback | gymnasium.Env | torch.optim.Optimizer | type)
    return hasattr(value, "__dict__") and not is_collaborator and not _is_installed(type(value))


def _is_installed(cls: type) -> bool:
    package, file = cls.__module__.partition(".")[0], getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return is_stock(cls) or package in ("gymwire", *sys.builtin_module_names) or file.startswith(_INSTALLED)


def _attributes(value: Any) -> dict[str, Any]:
    if not isinstance(value, torch.nn.Module):
        return dict(vars(value))
    plain = {name: item for name, item in vars(value).items() if name not in _OF_EVERY_MODULE}
    parameters, buffers, layers = registered_parts(value)
    return parameters | buffers | layers | plain


def _assign(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, torch.nn.Module):
        is_parameter = name in registered_parts(holder)[0] and isinstance(value, torch.Tensor)
        setattr(holder, name, torch.nn.Parameter(value) if is_parameter else value)
    else:
        # Past a frozen dataclass's own `__setattr__`.
        vars(holder)[name] = value


def _filled(old: Any, array: Any, kind: str) -> Any:
    if kind == "tensor":
        new = torch.from_numpy(np.array(array))
        if not (isinstance(old, torch.Tensor) and _is_numeric(old)):
            return new
        if (old.shape, old.dtype) != (new.shape, new.dtype) or 0 in old.stride():
            old.data = new.to(old.device)
        else:
            old.data.copy_(new)
        return old
    if isinstance(old, np.ndarray) and old.flags.writeable and (old.shape, old.dtype) == (array.shape, array.dtype):
        old[...] = array
        return old
    return np.array(array)[()]


def _refilled(old: Any, kind: str, items: list[Any]) -> Any:
    if kind == "tuple" or type(old) is not _SEQUENCES[kind]:
        return _SEQUENCES[kind](items)
    old.clear()
    (old.update if kind == "set" else old.extend)(items)
    return old
