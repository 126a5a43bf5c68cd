"""Any Gymnasium space, reshaped into one that SB3's policies accept."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces

from ..crowds.crowd import Entry, is_crowd
from ..errors import GymwireError
from ..spaces.arrays import is_image
from ..spaces.schema import VECTOR
from ..spaces.slots import Packing, Slot, choice_slots, dial_slot
from ..spaces.storage import dump_space

KeyPath = tuple[Any, ...]
# Which network the observations are for:
#   "stock"    one of SB3's. Pixels are reshaped for its CNN, and in a Dict, those too small for it are flattened.
#   "own"      the user's, which gets all that SB3 accepts as it is.
#   "vector"   one from a run of format 1, which has small images flattened and stacks of frames as they are.
Layout = Literal["stock", "own", "vector"]

# What a `torch.nn.ModuleDict` has as attributes, and so refuses as a key.
_TORCH_RESERVED = re.compile(
    r"_.*|(register|named|get|set)_.*|.*state_dict|T_destination|add_module|apply|bfloat16|buffers|call_super_init|"
    r"children|clear|compile|cpu|cuda|double|dump_patches|eval|extra_repr|float|forward|half|ipu|items|keys|modules|"
    r"mtia|parameters|pop|requires_grad_|share_memory|to|to_empty|train|training|type|update|values|xpu|zero_grad"
)


class Fitted(gymnasium.Wrapper):
    """A wrapper that flattens the observations and packs the actions that SB3 cannot take as they are."""

    def __init__(self, env: gymnasium.Env, layout: Layout = "stock") -> None:
        super().__init__(env)
        whole = env.observation_space
        self._packing = None if is_playable(env.action_space) else Packing(list(_slots(env.action_space)))
        # Each entry of the result that is not the vector, with its space. An observation that is one has the key "".
        self._entries: dict[str, tuple[KeyPath, spaces.Space]] = {}
        self._flattened: list[tuple[KeyPath, spaces.Space]] = []
        if _is_observable(whole, layout):
            self._entries = {"".join(path): (path, space) for path, space in leaves_of(whole)}
        else:
            for at, (path, space) in enumerate(leaves_of(whole)):
                if _is_pixels(space, layout):
                    self._entries[f"image/{at}"] = path, space
                else:
                    self._flattened.append((path, space))
        self._stacks = {key for key, (_, space) in self._entries.items() if _needs_channels(space, layout)}
        parts = {
            key: _channel_box(space) if key in self._stacks else space for key, (_, space) in self._entries.items()
        }
        self._is_unchanged = _is_observable(whole, layout) and not self._stacks
        if self._flattened:
            lows, highs = zip(*(_flat_box(space) for _, space in self._flattened), strict=True)
            parts[VECTOR if parts else ""] = spaces.Box(np.concatenate(lows), np.concatenate(highs))
        if not self._is_unchanged:
            self.observation_space = parts[""] if "" in parts else spaces.Dict(parts)
        if self._packing:
            self.action_space = self._packing.space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self.observation(observation), info

    def step(self, action: Any) -> Any:
        observation, *outcome = self.env.step(self.action(action))
        return self.observation(observation), *outcome

    def changes_anything(self) -> bool:
        return not self._is_unchanged or bool(self._packing)

    def observation(self, observation: Any) -> Any:
        if self._is_unchanged:
            return observation
        entries = {key: part_at(observation, path) for key, (path, _) in self._entries.items()}
        for key in self._stacks:
            entries[key] = _channels_first(np.asarray(entries[key]))
        if self._flattened:
            flat = [_flatten(space, part_at(observation, path)) for path, space in self._flattened]
            entries[VECTOR if entries else ""] = np.concatenate(flat, dtype=np.float32)
        return entries.get("", entries)

    def action(self, action: Any) -> Any:
        return _rebuild(self.env.action_space, iter(self._packing.unpack(action))) if self._packing else action


class FittedCrowd(Fitted):
    """The same for each agent of a crowd."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        entries, info = self.env.reset(seed=seed, options=options)
        return self._fitted(entries), info

    def step(self, action: Any) -> Any:
        entries, *outcome = self.env.step({agent: self.action(chosen) for agent, chosen in action.items()})
        return self._fitted(entries), *outcome

    def _fitted(self, entries: list[Entry]) -> list[Entry]:
        return [entry._replace(observation=self.observation(entry.observation)) for entry in entries]


def fit(env: gymnasium.Env, layout: Layout = "stock") -> gymnasium.Env:
    """The env itself if SB3 can take its spaces, so that the common case pays nothing."""
    for space in (env.observation_space, env.action_space):
        dump_space(space)
    fitted = (FittedCrowd if is_crowd(env) else Fitted)(env, layout)
    return fitted if fitted.changes_anything() else env


def _is_pixels(space: spaces.Space, layout: Layout) -> bool:
    """Whether the network has a part that takes this space as an image."""
    if _has_pixel_range(space):
        return layout == "own" or is_image(space.shape or (), space.dtype)
    return _needs_channels(space, layout)


def _has_pixel_range(space: spaces.Space, axes: tuple[int, ...] = (3,)) -> bool:
    """SB3's own test for an image, which ignores its size."""
    if isinstance(space, spaces.Box) and len(space.shape) in axes and space.dtype == np.uint8:
        return bool((space.low == 0).all() and (space.high == 255).all())
    return False


def _needs_channels(space: spaces.Space, layout: Layout) -> bool:
    """A grey image without a channel axis, or a stack of images. SB3 would take either for a vector."""
    return layout == "stock" and _has_pixel_range(space, (2, 4)) and is_image(_channel_box(space).shape, np.uint8)


def _channels_first(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 4 and pixels.shape[3] < pixels.shape[1]:
        pixels = pixels.transpose(0, 3, 1, 2)
    return pixels.reshape(-1, *pixels.shape[-2:])


def _channel_box(space: spaces.Space) -> spaces.Box:
    return spaces.Box(0, 255, _channels_first(np.empty(space.shape or (), np.uint8)).shape, np.uint8)


def _counts_from_zero(space: spaces.Space) -> bool:
    if isinstance(space, spaces.MultiBinary):
        return isinstance(space.n, int)
    return (
        isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        and len(space.shape or ()) <= 1
        and not np.any(space.start)
    )


def _is_observable(space: spaces.Space, layout: Layout, nested: bool = False) -> bool:
    if isinstance(space, spaces.Dict) and not nested:
        return all(
            isinstance(key, str)
            and key
            and "." not in key
            and not _TORCH_RESERVED.fullmatch(key)
            and _is_observable(part, layout, True)
            for key, part in space.items()
        )
    if isinstance(space, spaces.Box):
        # An MLP takes a small image that stands alone. In a Dict, SB3 would give it to a CNN that it does not fit.
        is_for_mlp = layout == "stock" and not nested
        return bool(space.shape) and (_is_pixels(space, layout) or not _has_pixel_range(space) or is_for_mlp)
    return _counts_from_zero(space)


def is_playable(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Box):
        is_float = np.issubdtype(space.dtype, np.floating)
        return is_float and bool(space.shape) and space.is_bounded() and bool((space.low < space.high).all())
    return _counts_from_zero(space)


def leaves_of(space: spaces.Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves_of(part, (*path, key))
    else:
        yield path, space


def part_at(value: Any, path: KeyPath) -> Any:
    for key in path:
        value = value[key]
    return value


def _flat_box(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    box: Any = spaces.flatten_space(space)
    return box.low.astype(np.float32), box.high.astype(np.float32) / (255 if _has_pixel_range(space) else 1)


def _flatten(space: spaces.Space, value: Any) -> Any:
    if isinstance(space, spaces.MultiDiscrete):
        value = np.asarray(value)
    flat: Any = spaces.flatten(space, value)
    return flat / np.float32(255) if _has_pixel_range(space) else flat


def whole_range(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least value and the number of values of each element of a space of whole numbers."""
    if isinstance(space, spaces.Box):
        low = space.low.astype(np.int64)
        return low, space.high.astype(np.int64) - low + 1
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64), np.full(space.shape, 2)
    return np.asarray(space.start), np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)


def _slots(whole: spaces.Space) -> Iterator[Slot]:
    for path, space in leaves_of(whole):
        name = "action_space" + "".join(f"[{key!r}]" for key in path)
        if isinstance(space, spaces.Box) and not space.is_bounded():
            raise GymwireError(
                f"{name} cannot be a policy's output: {space} has no bounds. Give it a finite low and high."
            )
        if np.issubdtype(space.dtype, np.floating):
            yield dial_slot(name, spaces.flatdim(space))
        else:
            for count in whole_range(space)[1].ravel():
                yield from choice_slots(name, int(count), ordered=isinstance(space, spaces.Box))


def _rebuild(space: Any, decisions: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _rebuild(part, decisions) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_rebuild(part, decisions) for part in space)
    if np.issubdtype(space.dtype, np.floating):
        values = space.low + (next(decisions).reshape(space.shape) + 1) / 2 * (space.high - space.low)
        return np.asarray(np.clip(values.astype(space.dtype), space.low, space.high))
    least, counts = whole_range(space)
    values = least + np.reshape([next(decisions) if count > 1 else 0 for count in counts.ravel()], counts.shape)
    return int(values) if isinstance(space, spaces.Discrete) else np.asarray(values, space.dtype)
