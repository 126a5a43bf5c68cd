"""One job's config: validated for use, and redacted for showing and storing."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...envs.errors import GymwireError
from ...envs.redaction import LONG, REDACTED, SECRET_ARGUMENT, redact, scrub, secrets_in
from .compose import is_group
from .overrides import apply
from .settings import Settings, fields_of, validate

# Everything that has been a secret in this process. Commands scrub what they print with it.
SECRETS: list[str] = []

_MAY_HOLD_SECRETS = ("env.connection", "env.launch", "env.kwargs", "storage")
_VARIABLE = re.compile(r"""\$\{\s*oc\.env:\s*['"]?(\w+)""")
_ADDRESS = re.compile(r"\d{1,5}|(localhost|\d+(\.\d+){3})(:\d+)?")


class JobConfig:
    """`lenient` leaves an interpolation that cannot be resolved here, for a job that will run elsewhere."""

    def __init__(self, config: DictConfig, lenient: bool = False, other_keys: tuple[str, ...] = ()) -> None:
        setup_globals()
        self._written = _with_defaults(OmegaConf.to_container(config))
        if hidden := [key for key, value in leaves(self._written) if REDACTED in str(value)]:
            again = " ".join(f"{key}=..." for key in hidden)
            raise GymwireError(f"The run's secrets were not stored. Give them again: {again}")
        self._resolved = _resolve(self._written, lenient)
        env = self._resolved["env"] if isinstance(self._resolved["env"], dict) else {}
        self._secrets = secrets_in([env.get("connection"), env.get("launch"), self._resolved["storage"]])
        self._secrets |= secrets_in(env.get("kwargs"), SECRET_ARGUMENT)
        SECRETS[:] = {*SECRETS, *self._secrets, *_secrets_in_variables(self._written)}
        # For a stored config, the keys that the overrides gave another value.
        self.changed: list[str] = []
        self.settings = validate(Settings, self._resolved, other_keys)

    @classmethod
    def from_stored(cls, text: str, overrides: Sequence[Override], other_keys: tuple[str, ...] = ()) -> "JobConfig":
        config = OmegaConf.create(text)
        assert isinstance(config, DictConfig)
        for group in filter(is_group, overrides):
            key = group.key_or_group
            raise GymwireError(
                f"{key}= cannot be changed for a run that exists. Override single keys, as in env.connection.url=..."
            )
        before = dict(leaves(_with_defaults(OmegaConf.to_container(config))))
        apply(config, overrides)
        job = cls(config, other_keys=other_keys)
        after = dict(leaves(job._written))
        job.changed = [key for key in before | after if before.get(key) != after.get(key)]
        return job

    def relocated(self, output: str, storage: str | None) -> "JobConfig":
        return JobConfig(OmegaConf.create({**self._written, "output": output, "storage": storage}))

    def stored(self) -> str:
        """YAML with every default filled in, `${...}` as it was written, and no secret."""
        shown = copy.deepcopy(self._written)
        env = shown["env"]
        env["connection"], shown["storage"] = redact(env["connection"]), redact(shown["storage"])
        for key in ("launch", "kwargs"):
            env[key] = _each_text(redact(env[key], keys=SECRET_ARGUMENT), lambda text: scrub(text, self._secrets))
        return OmegaConf.to_yaml(shown)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted key and value of everything in nested dicts and lists."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _secrets_in_variables(written: dict[str, Any]) -> Iterator[str]:
    """The values of the variables that the config names. Addresses are spared, since errors need to show them."""
    for key, text in leaves(written):
        for use in _VARIABLE.finditer(str(text)) if key.startswith(_MAY_HOLD_SECRETS) else ():
            value, before, after = os.environ.get(use[1], ""), text[: use.start()], text[use.end() :]
            stands_for_host = (
                key.endswith(".host")
                or use[1].upper().endswith(("HOST", "HOSTNAME"))
                or (re.search(r"://([^/\s]*@)?$", before) and not re.match(r"[^/\s]*@", after))
            )
            if re.fullmatch(r"\w+://\S+", value):
                segments = value.partition("?")[0].split("/")[3:] if key != "storage" else []
                yield from secrets_in([value, {"secret": [part for part in segments if len(part) >= LONG]}])
            elif not (_ADDRESS.fullmatch(value) or (stands_for_host and re.fullmatch(r"[\w.:-]+", value))):
                yield from secrets_in({"secret": value})


def _each_text(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _with_defaults(values: Any) -> dict[str, Any]:
    """So that `${seed}` resolves, and a stored run keeps its meaning if a default changes."""
    for key, default, _ in fields_of(Settings):
        section, _, name = key.rpartition(".")
        if section and values.get(section) is None:
            values[section] = {}
        parent = values[section] if section else values
        if isinstance(parent, dict) and key != "env.id":
            is_empty = parent.get(name) is None and isinstance(default, dict | list)
            parent[name] = copy.deepcopy(default) if is_empty else parent.get(name, default)
    if isinstance(values["algo"], dict):
        values["algo"] = {**Settings.model_fields["algo"].default, **values["algo"]}
    return values


def _resolve(values: dict[str, Any], lenient: bool) -> dict[str, Any]:
    try:
        config = OmegaConf.create(values)
        for key, value in leaves(values) if lenient else ():
            if "${oc.env:" in str(value) and OmegaConf.select(config, key, throw_on_resolution_failure=False) is None:
                OmegaConf.update(config, key, "ws://set-on-the-cluster" if key.endswith("url") else "1")
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise GymwireError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None
    return resolved
