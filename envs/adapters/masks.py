"""An env's mask of legal actions, in the one layout that sb3-contrib's policies take."""

from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import GymwireError, brief
from .fitting import is_playable, leaves_of, part_at, whole_range


class MaskLayout:
    """The masks of an action space: a flag for each value of each of its choices, end to end.

    It takes the env's own space, and gives masks for the space that `fit` makes of it.
    """

    def __init__(self, space: spaces.Space) -> None:
        self._space, self._leaves = space, list(leaves_of(space))
        if not all(np.issubdtype(leaf.dtype, np.integer) for _, leaf in self._leaves):
            raise GymwireError(f"Only choices can be masked, and the actions are {space}.")
        sizes = np.concatenate([whole_range(leaf)[1].ravel() for _, leaf in self._leaves])
        self._given_width = int(sizes.sum())
        # From a choice's value to its place in the env's own mask.
        self._offsets = (
            sizes.cumsum() - sizes - np.concatenate([whole_range(leaf)[0].ravel() for _, leaf in self._leaves])
        )
        # Where `fit` packs the space, a choice of one is no choice.
        is_kept = (sizes > 1) | is_playable(space)
        self._kept = slice(None) if is_kept.all() else is_kept.repeat(sizes)
        *self._starts, self.width = np.cumsum([0, *sizes[is_kept]]).tolist()

    def fit(self, given: Any, observation: Any) -> np.ndarray:
        """`given` is flat, or nested as the space is. The observation only names the state in an error."""
        mask = self._flatten(given)
        if mask.shape != (self._given_width,) or (mask.dtype != bool and not ((mask == 0) | (mask == 1)).all()):
            raise GymwireError(
                f"The action mask {brief(given)} does not fit {self._space}. It needs {self._given_width:,} flags, "
                "0 or 1: one for each value of each choice."
            )
        mask = mask[self._kept].astype(bool)
        if not np.logical_or.reduceat(mask, self._starts).all():
            raise GymwireError(
                f"The action mask leaves no action for the observation {brief(observation)}. "
                "End the episode there, or allow an action that passes."
            )
        return mask

    def allows(self, given: Any, action: Any) -> bool:
        """Both are the env's own. A mask of another form, which a wrapper may convert, rules nothing out."""
        mask = self._flatten(given)
        picks = np.concatenate([np.ravel(part_at(action, path)) for path, _ in self._leaves]).astype(int)
        return mask.shape != (self._given_width,) or bool(mask[picks + self._offsets].all())

    def sample(self, mask: np.ndarray, rng: np.random.Generator) -> list[int]:
        """A legal value of each choice."""
        return [int(rng.choice(np.flatnonzero(part))) for part in np.split(mask, self._starts[1:])]

    def _flatten(self, given: Any) -> np.ndarray:
        try:
            return _flat([part_at(given, path) for path, _ in self._leaves] if isinstance(given, dict) else given)
        except KeyError, IndexError, TypeError, ValueError:
            return np.empty(0)


def _flat(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flat(part) for part in mask])
    return np.ravel(mask)
