"""Keeping secrets out of what SB3 pickles, which includes whatever objects the `algo` settings were built into."""

import copy
import io
import pickle
from types import FunctionType
from typing import IO, Any

import cloudpickle
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from ....envs.redaction import REDACTED, is_secret_name
from ....envs.scrubbing import SECRETS, holds_secret, scrub
from ....workers.internals.sb3_internals import AlgorithmInternals


def save_without_secrets(model: BaseAlgorithm, file: IO[bytes]) -> None:
    """`model.save`, with `REDACTED` for each known secret. The model itself keeps its secrets."""
    stand_in: Any = copy.copy(model)
    left_out = ["get_parameters"]
    if SECRETS:
        for name in vars(model).keys() - AlgorithmInternals(model).unpickled_names():
            attribute = _without_secrets({name: vars(model)[name]})
            vars(stand_in).update(attribute)
            # A closure cannot be copied. SB3 loads a file that lacks an attribute with that attribute's default.
            if _SecretFinder(attribute).found:
                left_out.append(name)
        # An optimiser's state includes its arguments.
        stand_in.get_parameters = lambda: _without_secrets(model.get_parameters())
    stand_in.save(file, exclude=left_out)


def _without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    shown = {id(secret): text for secret, text in _SecretFinder(values).found}
    if not shown:
        return values
    # A copy by way of a pickle, whose persistent ids stand for what is replaced, and for what is shared with it.
    outside, file = list[Any](), io.BytesIO()

    class Copier(cloudpickle.Pickler):
        """The writing half of the copy."""

        def persistent_id(self, obj: Any) -> int | None:
            if id(obj) not in shown and not isinstance(obj, torch.Tensor | type | FunctionType):
                return None
            outside.append(shown.get(id(obj), obj))
            return len(outside) - 1

    class Reader(pickle.Unpickler):
        """The reading half."""

        def persistent_load(self, pid: Any) -> Any:
            return outside[pid]

    Copier(file).dump(values)
    file.seek(0)
    return Reader(file).load()


class _SecretFinder(cloudpickle.Pickler):
    """A search through all that a pickle of the value would hold. `found` has each secret, and what to store for it."""

    def __init__(self, value: Any) -> None:
        # Later protocols would present the names of classes as strings too.
        super().__init__(io.BytesIO(), protocol=3)
        self.found: list[tuple[Any, str]] = []
        self._names = {REDACTED}
        self.dump(value)

    def persistent_id(self, obj: Any) -> str | None:
        if isinstance(obj, dict):
            for name, item in obj.items():
                if isinstance(name, str) and name.isidentifier():
                    self._names.add(name)
                # Too short to be searched for, or a number. Python shares one object among all equal small integers.
                is_plain = isinstance(item, str | float) or (isinstance(item, int) and item > 256)
                if is_plain and str(item) in SECRETS and is_secret_name(str(name)):
                    self.found.append((item, REDACTED))
        elif isinstance(obj, str) and obj not in self._names and holds_secret(obj):
            self.found.append((obj, scrub(obj)))
        return "skipped" if isinstance(obj, torch.Tensor) else None
