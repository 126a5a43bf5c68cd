"""Composing the YAML files with Hydra. The user's conf/ comes before ours."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.default_element import GroupDefault
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...envs.errors import GymwireError, suggest
from ..usage import options
from .overrides import apply, parse, value_of
from .settings import DEFAULT_ALGORITHM

DEFAULT_ENV, DEFAULT_TUNING = "cartpole_ws", "tuning/ppo_cartpole"


class _UserFiles(FileConfigSource):
    """Hydra overlooks a `# @package` line that follows a byte order mark, as Windows editors write one."""

    @staticmethod
    def scheme() -> str:
        return "userfile"

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        result.header = self._get_header_dict(
            Path(self.path, self._normalize_file_name(config_path)).read_text("utf-8-sig")
        )
        return result


def is_group(override: Override) -> bool:
    return (
        "." not in override.key_or_group
        and not isinstance(override._value, dict | list)
        and bool(options(override.key_or_group))
    )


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
    composed = _load(name, choices)

    def over(*files: str) -> Any:
        config = OmegaConf.merge(*(_load(file, {}) for file in files), composed)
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


def _choice(group: str, value: object) -> str | None:
    if value is not None and str(value).removesuffix(".yaml") not in options(group):
        hint = f" For a Gymnasium id or a class, write env.id={value}." if group == "env" else ""
        raise GymwireError(f"There is no {group}={value}. {suggest(str(value).lower(), options(group))}{hint}")
    return None if value is None else str(value).removesuffix(".yaml")


def _load(name: str, choices: dict[str, str | None]) -> DictConfig:
    # Hydra's public API can only search another folder after the primary one, and the user's must come first.
    version.setbase("1.3")
    setup_globals()
    search_path = create_config_search_path("pkg://gymwire.conf")
    user_folder = Path("conf").resolve()
    if user_folder.is_dir():
        SourcesRegistry.instance().register(_UserFiles)
        search_path.prepend("user", f"userfile://{user_folder}")
    loader = ConfigLoaderImpl(search_path)
    try:
        primary = loader.repository.load_config(name)
        listed = {entry.group for entry in (primary and primary.defaults_list) or () if isinstance(entry, GroupDefault)}
        arguments = [
            f"{'' if group in listed else '+'}{group}={option}" if option else f"~{group}"
            for group, option in choices.items()
            if option or (group in listed and group == "algo")
        ]
        config = loader.load_configuration(name, arguments, RunMode.RUN, from_shell=False)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        reason = str(error).partition("Config search path")[0].strip()
        raise GymwireError(f"Cannot load the config: {reason}") from None
    OmegaConf.set_struct(config, False)
    del config["hydra"]
    return config
