"""Finding the Python objects that a network's code can read."""

import gc
import logging
import random
import sys
import sysconfig
from abc import ABC
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from stable_baselines3.common.distributions import Distribution

from ...envs.imports import names_in

_FRAMEWORKS = {"torch", "stable_baselines3", "gymwire"}
_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
# These change all the time, and hold nothing for a network to compute with.
_BOOKKEEPERS = (torch.optim.Optimizer, Distribution, Space, logging.Logger, type(vars(ABC)["_abc_impl"]))
_BY_VALUE = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)
_OF_EVERY_MODULE = vars(torch.nn.Module()).keys()
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

Place = tuple[dict[str, Any], str]


class Reach:
    """A walk through attributes, hooks, classes, closures and the globals that the user's functions name."""

    def __init__(self, network: torch.nn.Module) -> None:
        self.attributes, self.globals = list[Place](), list[Place]()
        # Containers are known by the objects in them, and dicts by their keys too.
        self.containers, self.dicts = list[Any](), list[dict[Any, Any]]()
        self.by_value, self.tensors = list[Any](), list[torch.Tensor]()
        # A user's networks may be installed like a library.
        self._packages = {_package(type(layer).__module__) for layer in network.modules()} - _FRAMEWORKS
        self._modules, self._names = list[dict[str, Any]](), set[str]()
        seen, imported, pending = dict[int, Any](), [], [network]
        while pending:
            item = pending.pop()
            if id(item) not in seen:
                seen[id(item)] = item
                pending += self._enter(item)
            if not pending:
                imported = [(module, name) for module in self._modules for name in self._names & module.keys()]
                pending = [module[name] for module, name in imported if id(module[name]) not in seen]
        self.globals += imported

    def _enter(self, item: Any) -> Iterable[Any]:
        """Note how a change in the item would show. Returns what the item leads to."""
        kind = type(item)
        if issubclass(kind, torch.nn.Module):
            return self._enter_layer(item)
        if kind is FunctionType:
            return self._enter_function(item)
        if issubclass(kind, type):
            return [vars(item), *item.__bases__] if self._is_users(item.__module__) else ()
        if issubclass(kind, torch.Tensor):
            self.tensors += [item] if item.layout is torch.strided else []
            return [item._backward_hooks]
        if hasattr(kind, "cache_clear"):
            return [item.__wrapped__]
        if issubclass(kind, _BY_VALUE):
            self.by_value.append(item)
        elif issubclass(kind, ModuleType):
            self._modules += [vars(item)] if self._is_users(item.__name__) else []
        elif not issubclass(kind, _BOOKKEEPERS) and kind not in (str, int, float):
            # Python moves an object's attributes into a dict when that is first asked for, which is no change.
            hasattr(item, "__dict__")
            self.containers.append(item)
            self.dicts += [item] if kind is dict else []
            return [kind, *gc.get_referents(item)]
        return [kind]

    def _enter_layer(self, layer: torch.nn.Module) -> Iterable[Any]:
        self.dicts.append(own := vars(layer))
        holders = (own, layer._modules, layer._parameters, layer._buffers)
        places = [(holder, name) for holder in holders for name in holder.keys() - _OF_EVERY_MODULE]
        self.attributes += places
        return [type(layer), *map(own.get, _HOOKS), *holders[1:], *(holder[name] for holder, name in places)]

    def _enter_function(self, function: FunctionType) -> Iterable[Any]:
        # A library's decorator holds the user's function in its closure.
        held = [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
        space = function.__globals__
        if not self._is_users(space.get("__name__")):
            return held
        self._names.update(names_in(function.__code__))
        named = set(names_in(function.__code__, "_GLOBAL"))
        self.globals += [(space, name) for name in named]
        return [*held, *map(space.get, named)]

    def _is_users(self, module: Any) -> bool:
        return _package(module) in self._packages or not is_library(module)


def is_library(module: Any) -> bool:
    package, file = _package(module), getattr(sys.modules.get(module), "__file__", None) or ""
    return package in _FRAMEWORKS or package in sys.builtin_module_names or file.startswith(_INSTALLED)


def _package(module: Any) -> str:
    return str(module).partition(".")[0]
