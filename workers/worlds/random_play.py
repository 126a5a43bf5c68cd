"""Random actions, for trying an env out."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from ...envs.crowds.crowd import Entry, asked
from ...envs.errors import GymwireError
from .stack import EnvStack


def random_action(stack: EnvStack, seed: int, mask: Callable[[], np.ndarray], is_masked: bool) -> Any:
    """A legal one, where the env says which those are. If the policy `is_masked`, it must."""
    space = stack.spare_action_space
    space.seed(seed)
    action = space.sample()
    if isinstance(space, spaces.Box):
        return action
    # A mask that nothing can use is an error only where a policy needs it.
    with contextlib.nullcontext() if is_masked else contextlib.suppress(GymwireError):
        picks = stack.mask_layout.sample(mask(), np.random.default_rng(seed))
        return picks[0] if isinstance(space, spaces.Discrete) else np.array(picks, space.dtype).reshape(action.shape)
    return action


def random_actions(stack: EnvStack, seed: int, entries: list[Entry], is_masked: bool) -> dict[Any, Any]:
    """The same for each agent of a crowd that these entries ask."""
    actions = {}
    for place, entry in enumerate(asked(entries)):
        mask = functools.partial(stack.fit_mask, entry.info.get("action_mask"), entry.observation)
        actions[entry.agent] = random_action(stack, seed + place, mask, is_masked)
    return actions
