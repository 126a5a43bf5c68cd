"""Arrays, images and audio. On the wire each is a JSON list or base64 of its little-endian bytes."""

import base64
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

import numpy as np
from gymnasium import spaces
from pydantic_core import CoreSchema, core_schema

from ..errors import GymwireError, brief
from .codec import Codec, Entries, Marker
from .scalars import FLOAT32_MAX
from .slots import Slot, dial_slot

# SB3's CNN cannot take a smaller image.
MIN_IMAGE_SIDE = 36
_IMAGE_FILES = (b"\x89PNG", b"\xff\xd8\xff")


def is_image(shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether an array is pixels, with or without a channel axis at either end, and large enough for a CNN."""
    sides = shape if len(shape) == 2 else shape[1:] if len(shape) == 3 and shape[0] == min(shape) else shape[:-1]
    return np.dtype(dtype) == np.uint8 and len(sides) == 2 and min(sides) >= MIN_IMAGE_SIDE


def _numbers(value: Any, dtype: np.dtype) -> np.ndarray:
    """The numbers as they were sent, not yet cast, so that a cast cannot hide a bad one."""
    if isinstance(value, str):
        value = base64.b64decode(value, validate=True)
    array = np.frombuffer(value, dtype.newbyteorder("<")) if isinstance(value, bytes) else np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ValueError("expected numbers, as a list or as base64")
    largest = float(np.finfo(dtype).max) if dtype == np.float16 else FLOAT32_MAX
    if "f" in (array.dtype.kind, dtype.kind) and not float(np.abs(array).max(initial=0)) <= largest:
        raise ValueError(f"expected finite numbers of at most {largest:g}")
    return array


class _ArrayMarker(Marker):
    """A marker of a field that holds a NumPy array."""

    def validate(self, value: Any) -> np.ndarray:
        raise NotImplementedError

    def __get_pydantic_core_schema__(self, annotation: Any, _: Any) -> CoreSchema:
        as_list = core_schema.plain_serializer_function_ser_schema(np.ndarray.tolist, when_used="json")
        schema = core_schema.no_info_plain_validator_function(self.validate, serialization=as_list)
        return core_schema.nullable_schema(schema) if type(None) in get_args(annotation) else schema


@dataclass(frozen=True)
class Array(_ArrayMarker):
    """An array, as in `Annotated[np.ndarray, Array((64, 64, 3), "uint8")]`. Bytes and bools are bounded by their type.

    `image=True` keeps the shape of pixels that would otherwise join the vector: a small image, or a stack of frames.
    """

    shape: tuple[int, ...]
    dtype: Any = "float32"
    low: float | None = None
    high: float | None = None
    image: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(np.ravel(self.shape).tolist()))
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if not all(type(side) is int and side > 0 for side in self.shape):
            raise GymwireError(
                f"An Array needs a fixed shape, not {self.shape}. For a varying length, use a list with max_length."
            )
        if self.image and not (self.dtype == np.uint8 and 2 <= len(self.shape) <= 4):
            raise GymwireError(f"An image is an Array of uint8 with 2 to 4 axes, not of {self.dtype} {self.shape}.")
        for name, no_bound in (("low", -math.inf), ("high", math.inf)):
            bound = getattr(self, name)
            if not (bound is None or (isinstance(bound, Real) and (math.isfinite(bound) or bound == no_bound))):
                raise GymwireError(
                    f"An Array's {name} must be one number for all its elements, not {brief(bound)}. "
                    "Declare elements with different bounds as separate fields."
                )
            if bound == no_bound:
                object.__setattr__(self, name, None)

    @functools.cached_property
    def bounds(self) -> tuple[float, float]:
        kind = self.dtype.kind
        limits = np.iinfo(self.dtype) if kind in "iu" else None
        low, high = (limits.min, limits.max) if limits else (0, 1) if kind == "b" else (-math.inf, math.inf)
        return low if self.low is None else self.low, high if self.high is None else self.high

    def validate(self, value: Any) -> np.ndarray:
        array = _numbers(value, self.dtype)
        if array.shape not in (self.shape, (math.prod(self.shape),)):
            is_file = array.tobytes().startswith(_IMAGE_FILES)
            found = "a PNG or JPEG file; send the raw pixels" if is_file else array.shape
            raise ValueError(f"expected the shape {self.shape}, not {found}")
        if self.dtype.kind == "f":
            # Compared at the declared precision, since a float32's 0.7 is less than Python's.
            array = array.astype(self.dtype, copy=False)
        low, high = self.bounds
        may_exceed = array.dtype != self.dtype or (self.low, self.high) != (None, None)
        if may_exceed and not low <= array.min() <= array.max() <= high:
            raise ValueError(f"expected values from {low} to {high}")
        if array.dtype.kind == "f" and self.dtype.kind != "f" and (array % 1).any():
            raise ValueError("expected whole numbers")
        return array.astype(self.dtype).reshape(self.shape)

    def codec(self, path: str) -> Codec:
        return _Array(path, self)


class _Array(Codec):
    """An array, as numbers of the vector or as an entry of its own."""

    def __init__(self, path: str, array: Array) -> None:
        self.array = array
        low, high = array.bounds
        self.scaled = array.dtype.itemsize == 1 or None not in (array.low, array.high)
        super().__init__(path, f"{array.dtype} array {array.shape}" + (f" from {low} to {high}" if self.scaled else ""))
        self.middle, self.half = ((low + high) / 2, (high - low) / 2) if self.scaled else (0.0, 1.0)
        size = math.prod(array.shape)
        if array.image or is_image(array.shape, array.dtype):
            self.entry = spaces.Box(0, 255, (*array.shape, 1) if len(array.shape) == 2 else array.shape, np.uint8)
        else:
            self.width = size
        if self.scaled:
            self.slots = [dial_slot(path, size)]
        else:
            self.slots = [Slot(path, spaces.Box(low, high, (size,), array.dtype), free=True)]
            self.unplayable = "it has no bounds. Declare them, as in Array(shape, low=-1, high=1)."

    def encode(self, value: Any, vector: np.ndarray, at: int, entries: Entries) -> None:
        # pydantic does not validate defaults, so this may be a list.
        value = np.asarray(value, self.array.dtype)
        if self.entry:
            entries[self.path] = value.reshape(self.entry.shape)
        elif not self.scaled:
            vector[at : at + self.width] = value.ravel()
        elif self.half:
            vector[at : at + self.width] = ((value.ravel() - self.middle) / self.half).clip(-1, 1)

    def decode(self, decisions: Iterator[Any]) -> Any:
        values = next(decisions)
        if self.scaled:
            values = self.middle + self.half * values
            values = (values if self.array.dtype.kind == "f" else values.round()).clip(*self.array.bounds)
        return values


@dataclass(frozen=True)
class Audio(_ArrayMarker):
    """A mono waveform of up to `seconds`: floats in [-1, 1], or base64 of 16-bit PCM.

    The policy sees a log-mel spectrogram of `bands` rows, with a column for every 20 ms.
    """

    sample_rate: int
    seconds: float = 1.0
    bands: int = 32

    def validate(self, value: Any) -> np.ndarray:
        samples = _numbers(value, np.dtype(np.int16))
        if samples.dtype == np.int16:
            samples = samples / np.float32(32768)
        if samples.ndim != 1:
            raise ValueError("expected one channel, as a flat list")
        if len(samples) > round(self.sample_rate * self.seconds):
            raise ValueError(f"expected at most {self.seconds:g} s of audio; raise Audio(seconds=...) for more")
        if np.abs(samples).max(initial=0) > 2:
            raise ValueError("expected samples in [-1, 1]; send 16-bit PCM as base64")
        return samples.astype(np.float32, copy=False)

    def codec(self, path: str) -> Codec:
        return _Spectrogram(path, self)


class _Spectrogram(Codec):
    """A clip of audio, as its spectrogram."""

    FLOOR_DB = -80
    unplayable = "it is a waveform. Let the policy choose among sounds, with a Literal."

    def __init__(self, path: str, audio: Audio) -> None:
        super().__init__(path, f"audio, {audio.seconds:g} s at {audio.sample_rate} Hz in {audio.bands} bands")
        self.hop = max(audio.sample_rate // 50, 2)
        self.columns = max(math.ceil(audio.sample_rate * audio.seconds / self.hop), 1)
        window = np.hanning(2 * self.hop)
        self.window = (window * 2 / window.sum()).astype(np.float32)
        # Triangular filters, evenly spaced on the mel scale.
        mels = np.log1p(np.fft.rfftfreq(2 * self.hop, 1 / audio.sample_rate) / 700)
        centres, spacing = np.linspace(0, mels[-1], audio.bands + 2, retstep=True)
        self.filters = np.maximum(1 - np.abs(mels - centres[1:-1, None]) / spacing, 0).astype(np.float32)
        self.entry = spaces.Box(0, 1, (audio.bands, self.columns), np.float32)

    def encode(self, value: Any, vector: np.ndarray, at: int, entries: Entries) -> None:
        padded = np.zeros((self.columns + 1, self.hop), np.float32)
        padded.ravel()[: len(value)] = value
        power = np.abs(np.fft.rfft(np.hstack([padded[:-1], padded[1:]]) * self.window)) ** 2
        decibels = 10 * np.log10(self.filters @ power.T + 1e-12)
        entries[self.path] = (1 - decibels / self.FLOOR_DB).clip(0, 1).astype(np.float32, copy=False)
