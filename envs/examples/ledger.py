"""A task whose every transition can be checked, for testing under faults. `simulator.py` is its other side."""

from typing import ClassVar, Literal

import numpy as np

from .. import Action, Env, Observe, WebSocketConnection

STEPS = 20


class Entry(Observe):
    """`episode` is unique within a simulator, `step` counts from 0, and `last` is the previous choice."""

    observe_type: ClassVar[str] = "ledger.entry"
    episode: int
    step: int
    last: int


class Pick(Action):
    """Pays `choice + step / 100`."""

    action_type: ClassVar[str] = "ledger.pick"
    choice: Literal[0, 1, 2, 3]


class Ledger(Env):
    """After 20 steps, even episodes terminate and odd ones are truncated."""

    REGISTER_OBSERVES = [Entry]
    REGISTER_ACTIONS = [Pick]
    connection_class = WebSocketConnection


def wrong_rows(
    before: np.ndarray,
    choices: np.ndarray,
    rewards: np.ndarray,
    after: np.ndarray,
    terminated: np.ndarray,
    ended: np.ndarray,
    order: Literal["episodes", "runs", "none"] = "episodes",
) -> np.ndarray:
    """Which transitions, given as [step, column] arrays, break the ledger's rules or do not join up.

    `order` says what a column holds: whole episodes, runs that may begin anywhere in one, or steps in no order.
    """
    episode, step, _ = np.moveaxis(before, -1, 0)
    is_last = step == STEPS - 1
    right = (after == np.stack([episode, step + 1, choices], -1)).all(-1)
    right &= np.abs(rewards - (choices + step / 100)) < 1e-4
    right &= (terminated == (is_last & (episode % 2 == 0))) & (ended | ~is_last)
    if order != "none":
        right[:-1] &= np.where(ended[:-1], (step[1:] == 0) | (order == "runs"), (after[:-1] == before[1:]).all(-1))
    return ~right
