"""The rule for which networks may be recorded, and noticing when a recording is out of date.

A network is recorded only if its code uses nothing but torch and its layers' own attributes, and those hold only
layers, tensors and plain values. The attributes are then all that a recording can freeze, so it is right for as long
as none of them has changed. Whatever the rule does not know runs in torch.
"""

import builtins
import itertools
import math
import operator
import weakref
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from stable_baselines3.common.distributions import Distribution

from ...envs.imports import names_in
from ..internals.sb3_internals import builds_policy
from ..internals.torch_internals import GLOBAL_HOOKS, has_hooks
from ..libraries import is_stock

_PLAIN = (bool, int, float, str, type(None), np.number, np.bool_, torch.dtype, torch.device)
# Every policy holds these, and no network computes with what changes in them.
_EQUIPMENT = (Space, torch.optim.Optimizer)
_PURE_BUILTINS = {
    *("abs", "bool", "dict", "enumerate", "float", "int", "isinstance", "len", "list", "max", "min", "range"),
    *("reversed", "sorted", "sum", "super", "tuple", "zip"),
}


class Untraceable(Exception):
    """A replay would not do what the function does."""


class Attributes:
    """What a network's layers hold, apart from the numbers in its tensors. Raises `Untraceable` against the rule."""

    def __init__(self, network: torch.nn.Module) -> None:
        self._seen: set[int] = set()
        self._mappings, self._sequences = list[Any](), list[Any]()
        self._tensors: list[torch.Tensor] = []
        self._add((network, *GLOBAL_HOOKS), "the network")
        self._entries = [dict(each) for each in self._mappings]
        self._items, self._data = [list(each) for each in self._sequences], [each.data for each in self._tensors]
        # Most are empty, as a layer's tables of hooks are, and a look at their size does for those.
        self._filled = [each for each in self._mappings if each]
        self._values = [*(each.values() for each in self._filled), *filter(None, self._sequences)]
        # Whether a layer is training changes all the time, and is set before each use.
        self._counts = [key != "training" for key in itertools.chain(*self._filled)]
        self._counts += (True for _ in itertools.chain(*self._sequences))
        self._objects, self._outline = list(self._current_objects()), self._current_outline()

    def are_unchanged(self) -> bool:
        return self._current_outline() == self._outline and all(
            map(operator.is_, self._current_objects(), self._objects, strict=True)
        )

    def restore(self) -> None:
        """Undo what the network's own code has assigned."""
        for mapping, items in zip(self._mappings, self._entries, strict=True):
            if isinstance(mapping, dict):
                mapping.clear()
                mapping.update(items)
        for sequence, items in zip(self._sequences, self._items, strict=True):
            if isinstance(sequence, list):
                sequence[:] = items
        for tensor, data in zip(self._tensors, self._data, strict=True):
            tensor.data = data

    def _current_objects(self) -> Iterator[Any]:
        return itertools.compress(itertools.chain(*self._values), self._counts)

    def _current_outline(self) -> list[Any]:
        """Sizes, keys and the tensors' memory."""
        outline = [*map(len, self._mappings), *map(len, self._sequences), *itertools.chain(*self._filled)]
        return [*outline, *map(torch.Tensor.data_ptr, self._tensors), *map(has_hooks, self._tensors)]

    def _add(self, value: Any, name: str) -> None:
        if isinstance(value, _PLAIN + _EQUIPMENT) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.nn.Module):
            self._add(type(value), name)
            self._add(vars(value), type(value).__name__)
        elif isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
            self._mappings.append(value)
            for key, item in value.items():
                self._add(item, f"{name}.{key}")
        elif type(value) in (list, set, tuple, torch.Size):
            self._sequences.append(value)
            for item in value:
                self._add(item, name)
        elif type(value) in (torch.Tensor, torch.nn.Parameter):
            self._add_tensor(value, name)
        elif isinstance(value, type) and issubclass(value, torch.nn.Module):
            self._add_class(value)
        elif isinstance(value, weakref.ref):
            self._add(value(), name)
        elif not (_is_torchs(value) or _is_equipment_class(value) or _is_stock_distribution(value)):
            raise Untraceable(f"{name} holds a {type(value).__name__}")

    def _add_tensor(self, tensor: Any, name: str) -> None:
        if has_hooks(tensor) or tensor.layout is not torch.strided:
            raise Untraceable(f"{name} has a hook, or is sparse")
        self._tensors.append(tensor)

    def _add_class(self, cls: type) -> None:
        for ancestor in cls.__mro__:
            if is_stock(ancestor) or ancestor.__module__ in ("builtins", "abc", "typing"):
                continue
            self._mappings.append(vars(ancestor))
            for name, member in vars(ancestor).items():
                function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                if isinstance(function, FunctionType):
                    if name not in ("__init__", "__annotate_func__") and not builds_policy(cls, name):
                        self._add_method(function, f"{ancestor.__name__}.{name}")
                elif not name.startswith(("__", "_abc_")):
                    self._add(member, f"{ancestor.__name__}.{name}")

    def _add_method(self, function: FunctionType, name: str) -> None:
        code, known = function.__code__, vars(builtins) | function.__globals__
        outside = [*names_in(code, "IMPORT_NAME"), *(each for each in code.co_freevars if each != "__class__")]
        for used in names_in(code, "_GLOBAL"):
            is_pure = used in _PURE_BUILTINS and used not in function.__globals__
            if not (is_pure or _is_torchs(known.get(used))):
                outside.append(used)
        if outside:
            raise Untraceable(f"{name} uses {outside[0]}")
        for default in (function.__defaults__, function.__kwdefaults__):
            self._add(default, name)


def _is_torchs(value: Any) -> bool:
    """A module, class or function of torch or SB3, or `math`."""
    if isinstance(value, ModuleType):
        return value is math or value.__name__.partition(".")[0] == "torch"
    return isinstance(value, type | FunctionType | BuiltinFunctionType) and is_stock(value)


def _is_equipment_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, _EQUIPMENT)


def _is_stock_distribution(value: Any) -> bool:
    return isinstance(value, Distribution) and is_stock(type(value))
