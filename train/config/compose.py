"""Composing the YAML files with Hydra. The user's conf/ comes before ours."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.default_element import GroupDefault
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...envs.errors import GymwireError, suggest
from .groups import options
from .hydra_internals import config_loader
from .overrides import apply, parse, value_of
from .settings import DEFAULT_ALGORITHM

DEFAULT_ENV, DEFAULT_TUNING = "cartpole_ws", "tuning/ppo_cartpole"


def is_group(override: Override) -> bool:
    is_nested = not override.is_sweep_override() and isinstance(override.value(), dict | list)
    return "." not in override.key_or_group and not is_nested and bool(options(override.key_or_group))


def compose(overrides: Sequence[Override], name: str = "config") -> DictConfig:
    """The config with the overrides applied and interpolations unresolved.

    The default env goes in last, and only if nothing has named another, so that none of it leaks into one.
    """
    choices, values = {}, []
    for override in overrides:
        key = override.key_or_group
        if key == "algo._target_" or (key == "algo" and any(mark in str(value_of(override)) for mark in ".:")):
            choices["algo"] = "custom"
            values.append(parse(f"algo._target_={override.get_value_element_as_str()}"))
        elif is_group(override):
            choices[key] = None if override.is_delete() else _choice(key, value_of(override))
        else:
            values.append(override)
    composed, chosen = _load(name, choices)
    _name_the_algorithm(composed, chosen.get("algo"))
    _keep_the_named_env(composed, chosen.get("env"), "env" in choices, values)

    def over(*files: str) -> Any:
        config = OmegaConf.merge(*(_load(file, {})[0] for file in files), composed)
        apply(cast(DictConfig, config), values)
        return config

    plain: Any = OmegaConf.to_container(config := over())
    env, algo = plain.get("env") or {}, plain.get("algo") or {}
    if not (isinstance(env, dict) and isinstance(algo, dict)):
        return config
    if choices.get("env", DEFAULT_ENV) != DEFAULT_ENV or ("id" in env and "env" not in choices):
        return config
    is_ppo = algo.get("_target_", DEFAULT_ALGORITHM) == DEFAULT_ALGORITHM
    return over(f"env/{DEFAULT_ENV}", *([DEFAULT_TUNING] if is_ppo else []))


def _name_the_algorithm(config: DictConfig, file: str | None) -> None:
    """A user's algo/sac.yaml hides ours, and may hold only hyperparameters."""
    algo = config.get("algo")
    if file and isinstance(algo, DictConfig) and "_target_" not in list(algo):
        ours = Path(__file__).parents[2] / "conf" / "algo" / f"{file}.yaml"
        if not ours.is_file():
            raise GymwireError(
                f"conf/algo/{file}.yaml names no algorithm. Add one, as in _target_: {DEFAULT_ALGORITHM}"
            )
        algo._target_ = yaml.safe_load(ours.read_bytes())["_target_"]


def _keep_the_named_env(config: DictConfig, file: str | None, is_typed: bool, values: Sequence[Override]) -> None:
    """An env that the command line names, by `env=` (`is_typed`) or `env.id=`, is not mixed with a file's other one."""
    if not (file and isinstance(config.get("env"), DictConfig)):
        return
    composed_id = cast(Any, OmegaConf.to_container(config.env)).get("id")
    if is_typed:
        named = cast(Any, OmegaConf.to_container(_load(f"env/{file}", {})[0])).get("env") or {}
        if named.get("id", composed_id) != composed_id:
            config.env = named
    elif any(each.key_or_group == "env.id" and value_of(each) != composed_id for each in values):
        config.env.launch, config.env.connection = None, {}


def _choice(group: str, value: object) -> str | None:
    if value is not None and str(value).removesuffix(".yaml") not in options(group):
        may_be_id = group == "env" and not str(value).endswith(".yaml")
        hint = f" For a Gymnasium id or a class, write env.id={value}." if may_be_id else ""
        raise GymwireError(
            f"There is no {group}={value}. {suggest(Path(str(value)).stem.lower(), options(group))}{hint}"
        )
    return None if value is None else str(value).removesuffix(".yaml")


def _load(name: str, choices: dict[str, str | None]) -> tuple[DictConfig, dict[str, Any]]:
    """The config, and the file that was chosen from each group."""
    loader = config_loader(name)
    try:
        primary = loader.repository.load_config(name)
        defaults = (primary and primary.defaults_list) or ()
        listed = {entry.group: entry.value for entry in defaults if isinstance(entry, GroupDefault)}
        file = f"experiment/{choices.get('experiment', listed.get('experiment'))}"
        if (experiment := loader.repository.load_config(file)) and not experiment.header["package"]:
            raise GymwireError(f"The first line of conf/{file}.yaml must be: # @package _global_")
        arguments = [
            f"{'' if group in listed else '+'}{group}={option}" if option else f"~{group}"
            for group, option in choices.items()
            if option or (group in listed and group == "algo")
        ]
        config = loader.load_configuration(name, arguments, RunMode.RUN, from_shell=False)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        reason = (str(error) or str(error.__cause__)).partition("Config search path")[0].strip()
        raise GymwireError(f"Cannot load the config: {reason}") from None
    OmegaConf.set_struct(config, False)
    return config, dict(config.pop("hydra").runtime.choices)
