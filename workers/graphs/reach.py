"""Finding the Python objects that a network's code can read."""

import gc
import random
import sys
import sysconfig
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.distributions import Distribution

from ...envs.imports import names_in

# Their objects keep books and caches, but hold nothing for a user's network to compute with.
_FRAMEWORKS = {"torch", "stable_baselines3", "gymnasium", "gymwire", "logging", "_abc"}
_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
_BY_VALUE = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)
_OF_EVERY_MODULE = vars(torch.nn.Module()).keys()
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Reach:
    """A walk through attributes, hooks, classes, closures and the globals that the user's functions name."""

    def __init__(self, network: torch.nn.Module) -> None:
        # Where an object may be replaced, and the dicts that may gain an attribute.
        self.places, self.attributes = list[tuple[dict[str, Any], str]](), list[dict[str, Any]]()
        self.containers, self.by_value, self.tensors = list[Any](), list[Any](), list[torch.Tensor]()
        # A user's networks may be installed like a library.
        self._packages = {_package(type(layer).__module__) for layer in network.modules()} - _FRAMEWORKS
        self._namespaces, self._names = dict[int, dict[str, Any]](), set[str]()
        seen, named, pending = dict[int, Any](), [], [network]
        while pending:
            item = pending.pop()
            if id(item) not in seen:
                seen[id(item)] = item
                pending += self._enter(item)
            if not pending:
                named = [(space, name) for space in self._namespaces.values() for name in self._names & space.keys()]
                pending = [space[name] for space, name in named if id(space[name]) not in seen]
        self.places += named

    def _enter(self, item: Any) -> Iterable[Any]:
        """Note how a change in the item would show. Returns what the item leads to."""
        kind = type(item)
        if issubclass(kind, torch.nn.Module):
            self.attributes.append(own := vars(item))
            holders = (own, item._modules, item._parameters, item._buffers)
            places = [(holder, name) for holder in holders for name in holder.keys() - _OF_EVERY_MODULE]
            self.places += places
            return [kind, *(own[name] for name in _HOOKS), *holders[1:], *(holder[name] for holder, name in places)]
        if issubclass(kind, torch.Tensor):
            self.tensors.append(item)
        elif issubclass(kind, _BY_VALUE):
            self.by_value.append(item)
        elif issubclass(kind, ModuleType):
            if self._is_users(item.__name__):
                self._namespaces[id(vars(item))] = vars(item)
        elif issubclass(kind, type):
            return [vars(item), *item.__bases__] if self._is_users(item.__module__) else ()
        elif kind is FunctionType:
            if self._is_users(item.__globals__.get("__name__")):
                self._namespaces[id(item.__globals__)] = item.__globals__
                self._names.update(names_in(item.__code__))
            # A library's decorator holds the user's function in its closure.
            return item.__closure__, item.__defaults__, item.__kwdefaults__
        elif _package(kind.__module__) in _FRAMEWORKS or issubclass(kind, Distribution):
            return [kind]
        elif kind not in (str, int, float):
            # Python moves an object's attributes into a dict when that is first asked for, which is no change.
            hasattr(item, "__dict__")
            self.containers.append(item)
            return [kind, *gc.get_referents(item)]
        return ()

    def _is_users(self, module: Any) -> bool:
        package, file = _package(module), getattr(sys.modules.get(module), "__file__", None) or ""
        is_library = package in _FRAMEWORKS or package in sys.builtin_module_names or file.startswith(_INSTALLED)
        return package in self._packages or not is_library


def _package(module: Any) -> str:
    return str(module).partition(".")[0]
