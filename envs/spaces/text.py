"""Text, and fields with an encoder of the user's own."""

import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import ProtocolError
from .codec import Codec, Entries, Marker
from .slots import Slot

_MIX = np.uint64(0x9E3779B97F4A7C15)
_EDGE = "\x02"


def hash_text(text: str, size: int) -> np.ndarray:
    """Signed counts of the runs of one to four characters, hashed into `size` places and scaled to unit length.

    It works on characters, so it needs no word breaks. Saved policies depend on every bit of it.
    """
    padded = f"{_EDGE}{unicodedata.normalize('NFKC', text)}{_EDGE}"
    codes = np.frombuffer(padded.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.uint64)
    runs = [codes * _MIX]
    for length in range(1, 4):
        runs.append((runs[-1][:-1] ^ (runs[-1][:-1] >> np.uint64(29)) ^ codes[length:]) * _MIX)
    hashes = (np.concatenate(runs) >> np.uint64(33)).astype(np.int64)
    counts = np.bincount(hashes % (2 * size), minlength=2 * size)
    signed = counts[:size] - counts[size:]
    return signed / (np.sqrt(signed @ signed) or 1)


@dataclass(frozen=True)
class Text(Marker):
    """Text as `size` hashed counts of its character n-grams. A plain `str` field means `Text()`."""

    size: int = 256

    def codec(self, path: str, rules: dict[str, Any] | None = None) -> Codec:
        return _Text(path, self.size, rules or {})


class _Text(Codec):
    """A text, as hashed counts."""

    def __init__(self, path: str, size: int, rules: dict[str, Any]) -> None:
        super().__init__(path, f"text, hashed into {size} numbers")
        self.width = size
        self.unplayable = 'it is free text. List what may be said, as in Literal["yes", "no"].'
        shortest = rules.get("min_length", 0)
        space = spaces.Text(rules.get("max_length", shortest + 256), min_length=shortest)
        self.slots = [Slot(path, space, free=True)]

    def encode(self, value: Any, vector: np.ndarray, at: int, entries: Entries) -> None:
        vector[at : at + self.width] = hash_text(value, self.width)

    def decode(self, decisions: Iterator[Any]) -> Any:
        return next(decisions)


@dataclass(frozen=True)
class Encoder(Marker):
    """The policy sees `function(value)`, which must return `size` finite numbers. For observed fields of any type."""

    function: Callable[[Any], Any]
    size: int

    def codec(self, path: str) -> Codec:
        return _Encoded(path, self)


class _Encoded(Codec):
    """A field that a function of the user's encodes."""

    scaled = False
    unplayable = "an Encoder works in one direction only. Declare the field with bounds or as a Literal."

    def __init__(self, path: str, encoder: Encoder) -> None:
        super().__init__(path, f"{encoder.size} numbers from its own encoder")
        self.function, self.width = encoder.function, encoder.size

    def encode(self, value: Any, vector: np.ndarray, at: int, entries: Entries) -> None:
        numbers = np.asarray(self.function(value), np.float32).ravel()
        if numbers.size != self.width:
            raise ProtocolError(f"The encoder of {self.path} returned {numbers.size} numbers, not {self.width}.")
        if not np.isfinite(numbers).all():
            raise ProtocolError(f"The encoder of {self.path} returned NaN or infinity.")
        vector[at : at + self.width] = numbers
