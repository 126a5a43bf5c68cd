"""The command line of `train`, which `check`, `play` and `submit` share."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from hydra.core.override_parser.types import Override

from ...envs.errors import GymwireError
from ...envs.redaction import redact
from ..config.compose import compose
from ..config.job_config import JobConfig
from ..config.overrides import expand_sweeps, parse


@dataclass
class Arguments:
    overrides: list[Override]
    multirun: bool
    show_config: bool
    config_name: str

    def configs(self, lenient: bool = False) -> list[JobConfig]:
        """One for each run."""
        jobs = expand_sweeps(self.overrides) if self.multirun else [self.overrides]
        return [JobConfig(compose(job, self.config_name), lenient, other_keys=("resume", "experiment")) for job in jobs]


class _Parser(argparse.ArgumentParser):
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
