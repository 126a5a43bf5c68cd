"""Whether an env is still the one that a policy was trained on."""

import itertools
from typing import Any

from ....envs.env import has_legal_actions
from ....envs.errors import GymwireError
from ....envs.recipe import EnvRecipe
from ....envs.spaces.schema import schema_of
from ....envs.spaces.storage import load_space
from ....workers.pool import Pool
from .card import unfitted_spaces


def check_messages(card: dict[str, Any], recipe: EnvRecipe) -> None:
    typed = recipe.typed_class()
    if not (typed and card["messages"]) or recipe.lacks_messages():
        return
    if has_legal_actions(typed) != card.get("has_legal_actions", False):
        change = "was trained without" if has_legal_actions(typed) else "needs"
        raise GymwireError(f"This policy {change} {typed.__name__}.legal_actions. Restore the Env, or train again.")
    schema = schema_of(typed)
    names = [model.model.__name__ for model in (*schema.observes.values(), *schema.actions.values())]
    for old, new, name in itertools.zip_longest(card["messages"].items(), schema.fields().items(), names):
        change = _first_change(old, new, "") if not old or not new or old[0] != new[0] else None
        for pair in itertools.zip_longest(old[1].items(), new[1].items()) if not change else ():
            change = change or _first_change(*pair, name)
        if change:
            raise GymwireError(
                f"The messages have changed since this policy was trained: {change}. Restore them, or train again."
            )


def _first_change(old: Any, new: Any, owner: str) -> str | None:
    if old == new:
        return None
    if not (old and new):
        return f"{owner}{new[0]} is new" if new else f"{owner}{old[0]} is gone"
    if old[0] != new[0]:
        return f"{owner}{new[0]} stands where {owner}{old[0]} was"
    return f"{owner}{old[0]} was `{old[1]}` and is now `{new[1]}`"


def check_spaces(card: dict[str, Any], pool: Pool) -> None:
    if pool.published is not None:
        check_messages(card, pool.recipe)
    for name, old, new in zip(("observation", "action"), card["spaces"], unfitted_spaces(pool), strict=True):
        if old != new:
            raise GymwireError(
                f"The env's {name} space is {load_space(new)}, but the policy was trained on {load_space(old)}."
            )
