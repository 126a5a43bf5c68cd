"""Class attributes and globals that a callback has changed through an env, and that every env in the process sees."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

Place = tuple[Any, str]


class ProcessSettings:
    """The first value of each number or text that a call changes, so that evaluation can have it back."""

    def __init__(self) -> None:
        self._first: dict[Place, Any] = {}

    @contextlib.contextmanager
    def noting(self, classes: Iterable[type]) -> Iterator[None]:
        """Around a call on an env that is made of these classes."""
        ours = ("builtins", "typing", "gymnasium", "gymwire")
        theirs = {each for kind in classes for each in kind.__mro__ if each.__module__.partition(".")[0] not in ours}
        holders = [*theirs, *{sys.modules[kind.__module__] for kind in theirs if kind.__module__ in sys.modules}]
        before = {
            (holder, name): value
            for holder in holders
            for name, value in vars(holder).items()
            if type(value) in (bool, int, float, str, type(None))
        }
        yield
        for place, value in before.items():
            if getattr(*place, value) is not value:
                self._first.setdefault(place, value)

    def have_changed(self) -> bool:
        return bool(self._first)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        current = {place: getattr(*place) for place in self._first}
        try:
            _assign(self._first)
            yield
        finally:
            _assign(current)


def _assign(values: dict[Place, Any]) -> None:
    for (holder, name), value in values.items():
        setattr(holder, name, value)
