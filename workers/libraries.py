"""Telling the code of the libraries that Gymwire builds on from the user's."""

import functools
from types import FunctionType, MethodType
from typing import Any

_PACKAGES = ("torch", "stable_baselines3", "sb3_contrib")


def is_stock(thing: Any) -> bool:
    """Whether a class or a function is one of torch's, SB3's or sb3-contrib's own."""
    module = getattr(thing, "__module__", "")
    # `functools.wraps` gives a user's function the module of the one that it stands in for.
    written_in = (
        getattr(thing, "__globals__", {}).get("__name__", module)
        if isinstance(thing, FunctionType | MethodType)
        else module
    )
    return str(module).partition(".")[0] in _PACKAGES and str(written_in).partition(".")[0] in _PACKAGES


@functools.lru_cache
def extends_contrib(cls: type, name: str) -> bool:
    """Whether a class is sb3-contrib's of this name, or a subclass. That package need not be installed."""
    return any(each.__name__ == name and each.__module__.startswith("sb3_contrib.") for each in cls.__mro__)
