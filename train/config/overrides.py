"""Command-line overrides, in Hydra's grammar."""

import itertools
import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from ...envs.errors import GymwireError
from ...envs.redaction import redact, secrets_in
from ...envs.scrubbing import SECRETS

_KEY = re.compile(r"[+~]{0,2}[\w.@/$-]+", re.ASCII)


def parse(argument: str) -> Override:
    """Text that Hydra would want quoted, such as Chinese or a URL with a query, is taken as it is."""
    key, equals, value = argument.partition("=")
    if not _KEY.fullmatch(key) or not (equals or key.startswith("~")):
        raise GymwireError(f"Cannot read the argument {redact(key)!r}. Write each one as key=value, or see --help.")
    if re.fullmatch(r"\([^()]*,[^()]*\)", value):
        raise GymwireError(f"Write {key} with square brackets, as in {key}=[3,4], or quote it if it is text.")
    attempts = [argument]
    if not value.startswith(("[", "{", "'", '"')):
        attempts.append(f"{key}={QuotedString(value, Quote.single).with_quotes()}")
    for attempt in attempts:
        try:
            override = OverridesParser.create().parse_overrides([attempt])[0]
        except HydraException:
            continue
        if not override.is_sweep_override():
            # Some never reach a config, such as the URL of resume=, or those that submit only passes on.
            SECRETS.update(text for text in secrets_in(override.value(), override.key_or_group) if "${" not in text)
        return override
    # The value is not repeated, since it may be a secret.
    raise GymwireError(f"Cannot read the value of {key}. Check its brackets, and quote the text in it, as in ['a=b'].")


def expand_sweeps(overrides: Sequence[Override]) -> list[list[Override]]:
    """One list of overrides for each combination of the swept values."""

    def options(override: Override) -> list[Override]:
        if not override.is_sweep_override():
            return [override]
        if not (override.is_choice_sweep() or override.is_range_sweep()):
            raise GymwireError(f"{override.key_or_group} can be swept as a,b,c or range(1,4), and in no other way.")
        return [parse(f"{override.get_key_element()}={value}") for value in override.sweep_string_iterator()]

    return [list(combination) for combination in itertools.product(*map(options, overrides))]


def take(overrides: list[Override], *keys: str) -> dict[str, object]:
    """Remove the overrides that are a command's own options, and return their values."""
    taken = [override for override in overrides if override.key_or_group in keys]
    overrides[:] = [override for override in overrides if override.key_or_group not in keys]
    return {override.key_or_group: value_of(override) for override in taken}


def value_of(override: Override) -> object:
    if override.is_sweep_override():
        key = override.key_or_group
        raise GymwireError(
            f"{key} has several values. Add --multirun to try each, or write {key}=[a,b] or {key}=\"'a,b'\"."
        )
    return override.value()


def apply(config: DictConfig, overrides: Sequence[Override]) -> None:
    """Set the values, with or without Hydra's `+`. Unknown keys are left for the settings to refuse."""
    for override in overrides:
        key = override.key_or_group
        try:
            if override.is_delete():
                parent, _, name = key.rpartition(".")
                if isinstance(section := OmegaConf.select(config, parent), DictConfig) and name in section.keys():  # noqa: SIM118
                    del section[name]
            else:
                value = value_of(override)
                old = OmegaConf.select(config, key, throw_on_resolution_failure=False)
                merge = isinstance(value, dict) and OmegaConf.is_dict(old)
                OmegaConf.update(config, key, value, merge=merge, force_add=True)
        except GrammarParseError:
            # Its message quotes a part of the value, which may be a secret.
            raise GymwireError(f"{key} has a ${{ that starts no valid interpolation. As text, write \\${{.") from None
        except (OmegaConfBaseException, TypeError, ValueError) as error:
            raise GymwireError(f"Cannot change {key}: {str(error).splitlines()[0]}.") from None
