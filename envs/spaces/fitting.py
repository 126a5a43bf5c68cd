"""Any Gymnasium space, reshaped into one that SB3's policies accept."""

import re
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ..errors import GymwireError
from .arrays import is_image
from .schema import VECTOR
from .slots import Packing, Slot, choice_slots, dial_slot
from .storage import dump_space

Path = tuple[Any, ...]

# What a `torch.nn.ModuleDict` has as attributes, and so refuses as a key.
_TORCH_RESERVED = re.compile(
    r"_.*|(register|named|get|set)_.*|.*state_dict|T_destination|add_module|apply|bfloat16|buffers|call_super_init|"
    r"children|clear|compile|cpu|cuda|double|dump_patches|eval|extra_repr|float|forward|half|ipu|items|keys|modules|"
    r"mtia|parameters|pop|requires_grad_|share_memory|to|to_empty|train|training|type|update|values|xpu|zero_grad"
)


class Fitted(gymnasium.Wrapper):
    """Flattens the observations and packs the actions that SB3 cannot take as they are."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._observed = None if _is_observable(env.observation_space) else list(_leaves(env.observation_space))
        self._packing = None if _is_playable(env.action_space) else Packing(list(_slots(env.action_space)))
        if self._observed:
            self._images = {f"image/{at}": leaf for at, leaf in enumerate(self._observed) if _is_pixels(leaf[1])}
            self._observed = [leaf for leaf in self._observed if not _is_pixels(leaf[1])]
            entries: dict[str, spaces.Space] = {key: space for key, (_, space) in self._images.items()}
            if self._observed:
                lows, highs = zip(*(_flat_box(space) for _, space in self._observed), strict=True)
                entries[VECTOR] = spaces.Box(np.concatenate(lows), np.concatenate(highs))
            self.observation_space = spaces.Dict(entries) if self._images else entries[VECTOR]
        if self._packing:
            self.action_space = self._packing.space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self.observation(observation), info

    def step(self, action: Any) -> Any:
        observation, *outcome = self.env.step(self.action(action))
        return self.observation(observation), *outcome

    def observation(self, observation: Any) -> Any:
        if self._observed is None:
            return observation
        entries = {key: _at(observation, path) for key, (path, _) in self._images.items()}
        if self._observed:
            flat = [_flatten(space, _at(observation, path)) for path, space in self._observed]
            entries[VECTOR] = np.concatenate(flat, dtype=np.float32)
        return entries if self._images else entries[VECTOR]

    def action(self, action: Any) -> Any:
        return _rebuild(self.env.action_space, iter(self._packing.unpack(action))) if self._packing else action


def fit(env: gymnasium.Env) -> gymnasium.Env:
    """The env itself if SB3 can take its spaces, so that the common case pays nothing."""
    for space in (env.observation_space, env.action_space):
        dump_space(space)
    return env if _is_observable(env.observation_space) and _is_playable(env.action_space) else Fitted(env)


def _is_pixels(space: spaces.Space) -> bool:
    return _has_pixel_range(space) and is_image(space.shape or (), space.dtype)


def _has_pixel_range(space: spaces.Space) -> bool:
    """SB3's own test for an image, which ignores its size."""
    if isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8:
        return bool((space.low == 0).all() and (space.high == 255).all())
    return False


def _counts_from_zero(space: spaces.Space) -> bool:
    if isinstance(space, spaces.MultiBinary):
        return isinstance(space.n, int)
    return (
        isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        and len(space.shape or ()) <= 1
        and not np.any(space.start)
    )


def _is_observable(space: spaces.Space, nested: bool = False) -> bool:
    if isinstance(space, spaces.Dict) and not nested:
        return all(
            isinstance(key, str)
            and key
            and "." not in key
            and not _TORCH_RESERVED.fullmatch(key)
            and _is_observable(part, True)
            for key, part in space.items()
        )
    if isinstance(space, spaces.Box):
        return bool(space.shape) and (_is_pixels(space) or not _has_pixel_range(space))
    return _counts_from_zero(space)


def _is_playable(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Box):
        is_float = np.issubdtype(space.dtype, np.floating)
        return is_float and bool(space.shape) and space.is_bounded() and bool((space.low < space.high).all())
    return _counts_from_zero(space)


def _leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    else:
        yield path, space


def _at(value: Any, path: Path) -> Any:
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


def _whole_range(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least value and the number of values of each element of a space of whole numbers."""
    if isinstance(space, spaces.Box):
        low = space.low.astype(np.int64)
        return low, space.high.astype(np.int64) - low + 1
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64), np.full(space.shape, 2)
    return np.asarray(space.start), np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)


def _slots(whole: spaces.Space) -> Iterator[Slot]:
    for path, space in _leaves(whole):
        name = "action_space" + "".join(f"[{key!r}]" for key in path)
        if isinstance(space, spaces.Box) and not space.is_bounded():
            raise GymwireError(
                f"{name} cannot be a policy's output: {space} has no bounds. Give it a finite low and high."
            )
        if np.issubdtype(space.dtype, np.floating):
            yield dial_slot(name, spaces.flatdim(space))
        else:
            for count in _whole_range(space)[1].ravel():
                yield from choice_slots(name, int(count), ordered=isinstance(space, spaces.Box))


def _rebuild(space: Any, decisions: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _rebuild(part, decisions) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_rebuild(part, decisions) for part in space)
    if np.issubdtype(space.dtype, np.floating):
        values = space.low + (next(decisions).reshape(space.shape) + 1) / 2 * (space.high - space.low)
        return np.asarray(np.clip(values.astype(space.dtype), space.low, space.high))
    least, counts = _whole_range(space)
    values = least + np.reshape([next(decisions) if count > 1 else 0 for count in counts.ravel()], counts.shape)
    return int(values) if isinstance(space, spaces.Discrete) else np.asarray(values, space.dtype)
