"""The card in each saved policy, which says what it was trained on."""

import json
import os
from collections.abc import Mapping
from typing import Any

from ....envs.adapters.fitting import Fitted, Layout
from ....envs.env import Env, has_legal_actions
from ....envs.errors import GymwireError, suggest
from ....envs.recipe import EnvRecipe
from ....envs.redaction import REDACTED, map_leaves
from ....envs.spaces.schema import schema_of
from ....envs.spaces.storage import dump_space
from ....workers.pool import Pool
from ....workers.worker import Worker
from ...config.interpolations import with_variables
from ...config.job_config import leaves
from ...config.settings import Settings, StoredConfig


def unfitted_spaces(pool: Pool) -> list[dict[str, Any]]:
    def spaces(env: Any) -> list[dict[str, Any]]:
        env = env.env if isinstance(env, Fitted) else env
        return [dump_space(env.observation_space), dump_space(env.action_space)]

    return pool.call(Worker.apply, spaces, own={0: ([0],)})[0][0]


def write_card(settings: Settings, stored: StoredConfig, pool: Pool) -> dict[str, Any]:
    typed, env = pool.recipe.typed_class(), settings.env.model_dump(include={"id", "max_episode_steps"})
    if has_legal_actions(typed):
        # Acting takes an Env object to ask.
        env |= {"kwargs": stored.kwargs, "connection": stored.connection}
    return {
        "algo": stored.algo,
        "normalize": settings.normalize,
        "env": env | {"wrappers": stored.wrappers},
        "project": os.getcwd(),
        "messages": typed and schema_of(typed).fields(),
        "spaces": unfitted_spaces(pool),
        "layout": pool.layout,
        "has_legal_actions": has_legal_actions(typed),
        **({"agents": pool.agents} if pool.is_crowd else {}),
        # As text, since the order of its keys matters.
        **({} if pool.published is None else {"published": json.dumps(pool.published)}),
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
    # Nothing connects, so the connection's secrets are not needed.
    needed = card["env"] | {"connection": {}}
    if lacking := [key for key, value in leaves(needed, "env") if REDACTED in str(value)]:
        again = ", ".join(f'"{key}": ...' for key in lacking)
        raise GymwireError(
            f"The env's secrets were not stored. Pass secrets={{{again}}}, or set the variables they came from."
        )
    return EnvRecipe(**card["env"] | ({"id": env} if env else {})).with_published(
        json.loads(card.get("published", "null"))
    )
