"""The card in each saved policy: what it was trained on, and whether an env is still that one."""

import contextlib
import itertools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...envs.env import Env
from ...envs.errors import GymwireError, suggest
from ...envs.imports import NotFound
from ...envs.recipe import EnvRecipe
from ...envs.redaction import REDACTED, map_leaves
from ...envs.spaces.fitting import Fitted, Layout
from ...envs.spaces.schema import schema_of
from ...envs.spaces.storage import dump_space, load_space
from ...workers.pool import Pool
from ..config.interpolations import with_variables
from ..config.job_config import JobConfig, leaves


def unfitted_spaces(pool: Pool) -> list[dict[str, Any]]:
    def spaces(env: Any) -> list[dict[str, Any]]:
        env = env.env if isinstance(env, Fitted) else env
        return [dump_space(env.observation_space), dump_space(env.action_space)]

    return pool.call("apply", spaces, own={0: ([0],)})[0][0]


def write_card(config: JobConfig, pool: Pool) -> dict[str, Any]:
    settings = config.settings
    typed, env = settings.env.typed_class(), settings.env.model_dump(include={"id", "max_episode_steps"})
    return {
        "algo": config.standalone("algo"),
        "normalize": settings.normalize,
        "env": env | {"wrappers": config.standalone("env.wrappers")},
        "project": os.getcwd(),
        "messages": typed and schema_of(typed).fields(),
        "spaces": unfitted_spaces(pool),
        "layout": pool.layout,
    }


def layout_of(card: dict[str, Any]) -> Layout:
    return card.get("layout", "vector")


def with_secrets(card: dict[str, Any], secrets: Mapping[str, Any]) -> dict[str, Any]:
    """The card with its variables read and `secrets` put in by key. A secret that neither gives stays `REDACTED`."""
    settings = with_variables({"algo": card["algo"], "env": card["env"]})
    keys = [key for key, _ in leaves(settings)]
    for key in secrets.keys() - keys:
        raise GymwireError(f"secrets has {key}, which is no setting of this policy. {suggest(key, keys)}")
    return card | map_leaves(settings, lambda leaf: secrets.get(leaf.key, leaf.value))


def recipe_of(card: dict[str, Any], env: type[Env] | None) -> EnvRecipe:
    """`card` has been through `with_secrets`."""
    if lacking := [key for key, value in leaves(card["env"], "env") if REDACTED in str(value)]:
        again = ", ".join(f'"{key}": ...' for key in lacking)
        raise GymwireError(
            f"The wrappers' secrets were not stored. Pass secrets={{{again}}}, or set the variables they came from."
        )
    return EnvRecipe(**card["env"] | ({"id": env} if env else {}))


def enter_project(recipe: EnvRecipe | None, project: str, stack: contextlib.ExitStack) -> None:
    """Look for modules also where the run was started. If the env's own is only there, work from there."""
    try:
        if recipe:
            recipe.source()
    except NotFound:
        if not (recipe and Path(project).is_dir()):
            raise
        stack.enter_context(contextlib.chdir(project))
        recipe.source()
    if project not in sys.path and Path(project).is_dir():
        sys.path.append(project)


def check_messages(card: dict[str, Any], recipe: EnvRecipe) -> None:
    typed = recipe.typed_class()
    if not (typed and card["messages"]):
        return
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
    for name, old, new in zip(("observation", "action"), card["spaces"], unfitted_spaces(pool), strict=True):
        if old != new:
            raise GymwireError(
                f"The env's {name} space is {load_space(new)}, but the policy was trained on {load_space(old)}."
            )
