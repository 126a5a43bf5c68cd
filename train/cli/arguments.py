"""The command line of `train`, which `check`, `play` and `submit` share."""

import argparse
import contextlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf

from ...envs.errors import GymwireError
from ...envs.redaction import redact
from ..config.compose import compose
from ..config.job_config import JobConfig
from ..config.overrides import expand_sweeps, parse
from ..config.settings import DEFAULT_ALGORITHM, MASKED_ALGORITHM


@dataclass
class Arguments:
    """A command line, split into overrides and flags."""

    overrides: list[Override]
    multirun: bool
    show_config: bool
    config_name: str

    def configs(self, lenient: bool = False) -> list[JobConfig]:
        """One for each run."""
        jobs = expand_sweeps(self.overrides) if self.multirun else [self.overrides]
        return [self._config(job, lenient) for job in jobs]

    def _config(self, overrides: list[Override], lenient: bool) -> JobConfig:
        """An Env with `legal_actions` gets masked PPO in place of PPO, unless the command names an algorithm."""
        composed, other_keys = compose(overrides, self.config_name), ("resume", "experiment")
        config = JobConfig(composed, lenient, other_keys)
        is_named = any(each.key_or_group in ("algo", "algo._target_") for each in overrides)
        if is_named or config.settings.algo["_target_"] != DEFAULT_ALGORITHM or not self._is_masked(config):
            return config
        OmegaConf.update(composed, "algo._target_", MASKED_ALGORITHM)
        return JobConfig(composed, lenient, other_keys)

    def _is_masked(self, config: JobConfig) -> bool:
        # An env that fails to load is reported by the checks that follow. What its module prints is no config.
        with contextlib.suppress(Exception), contextlib.redirect_stdout(sys.stderr if self.show_config else sys.stdout):
            return bool(config.settings.env.name_if_masked())
        return False


class _Parser(argparse.ArgumentParser):
    """A parser that raises, where argparse would print and exit."""

    def error(self, message: str) -> NoReturn:
        raise GymwireError(f"{redact(message)}. Write settings as key=value, or see --help.")


def read_arguments(words: list[str]) -> Arguments:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", action="store_true")
    parser.add_argument("--config-name", "-cn", default="config")
    # How a submitted job gets its arguments, past the shell and Ray's logs.
    parser.add_argument("--arguments-file", type=Path)
    given = parser.parse_intermixed_args(words)
    if given.arguments_file:
        return read_arguments(json.loads(given.arguments_file.read_bytes()))
    # Hydra spells it `--cfg job`.
    overrides = [parse(word) for word in given.overrides if not (given.cfg and word == "job")]
    return Arguments(overrides, given.multirun, given.cfg, given.config_name)


def read_job(words: list[str]) -> Arguments:
    """The same, for the commands other than `train`."""
    arguments = read_arguments(words)
    if arguments.show_config:
        raise GymwireError("Only train takes --cfg. To see the config, run gymwire train --cfg with these overrides.")
    return arguments
