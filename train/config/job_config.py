"""One job's config: validated for use, and redacted for showing and storing."""

import copy
import functools
import operator
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...envs.errors import GymwireError
from ...envs.redaction import REDACTED, Leaf, map_leaves, secrets_in
from ...envs.scrubbing import SECRETS, SHORTEST, holds_secret
from .compose import is_group
from .interpolations import FROM_VARIABLE, secrets_in_variables, without_literal_secrets
from .overrides import apply
from .settings import Settings, StoredConfig, fields_of, validate


class JobConfig:
    """A composed config, with its validated `settings`.

    `lenient` leaves an interpolation that cannot be resolved here, for a job that will run elsewhere. The sections
    in `unused` may lack their secrets.
    """

    def __init__(
        self, config: DictConfig, lenient: bool = False, other_keys: tuple[str, ...] = (), unused: tuple[str, ...] = ()
    ) -> None:
        setup_globals()
        given: Any = OmegaConf.to_container(config)
        # Whether the number of replicas was asked for, and is not just the default.
        self.names_replicas = isinstance(given.get("env"), dict) and "replicas" in given["env"]
        self._written, self._unused = _with_defaults(given), unused
        self._secret_variables: set[str] = set()
        for key, value in leaves(self._written):
            for name, secrets in secrets_in_variables(Leaf(key, value)).items():
                SECRETS.update(secrets)
                self._secret_variables.update([name] if secrets else [])
        self._resolved = _resolve(self._written, lenient, unused)
        self._secrets = secrets_in(self._resolved)
        SECRETS.update(self._secrets)
        self._ask_for_secrets(unused)
        # For a stored config, the keys that the overrides gave another value.
        self.changed: list[str] = []
        self.settings = validate(Settings, self._resolved, other_keys)

    @classmethod
    def from_stored(
        cls, text: str, overrides: Sequence[Override], other_keys: tuple[str, ...] = (), unused: tuple[str, ...] = ()
    ) -> JobConfig:
        config = OmegaConf.create(text)
        assert isinstance(config, DictConfig)
        for group in filter(is_group, overrides):
            key = group.key_or_group
            raise GymwireError(
                f"{key}= cannot be changed for a run that exists. Override single keys, as in env.connection.url=..."
            )
        before = dict(leaves(_with_defaults(OmegaConf.to_container(config))))
        apply(config, overrides)
        job = cls(config, other_keys=other_keys, unused=unused)
        after, resolved = dict(leaves(job._written)), dict(leaves(job._resolved))
        job.changed = [
            key
            for key in before | after
            if before.get(key) != after.get(key) and not _fills_in(before.get(key), after.get(key), resolved.get(key))
        ]
        return job

    def with_values(self, values: dict[str, Any]) -> JobConfig:
        """A copy in which these dotted keys have other values."""
        config = OmegaConf.create(self._written)
        for key, value in values.items():
            OmegaConf.update(config, key, value)
        changed = JobConfig(config, unused=self._unused)
        changed.names_replicas = self.names_replicas
        return changed

    def stored(self) -> str:
        """YAML with every default filled in, `${...}` as it was written, and no secret."""
        return OmegaConf.to_yaml(self._stored_values())

    def for_storing(self) -> StoredConfig:
        return StoredConfig(
            self.stored(), *map(self.standalone, ("algo", "env.wrappers", "env.kwargs", "env.connection"))
        )

    def standalone(self, section: str) -> Any:
        """A section for storing apart from the rest: resolved, except where that would show a secret."""
        stored = dict(leaves(self._stored_values()))

        def shown(leaf: Leaf) -> Any:
            as_stored = stored.get(leaf.key)
            is_secret = without_literal_secrets(leaf, ()) != leaf.value or holds_secret(str(leaf.value))
            if not (is_secret or as_stored == REDACTED):
                return leaf.value
            if as_stored is not None and str(as_stored).count("${") == str(as_stored).count(FROM_VARIABLE):
                return as_stored
            # It is a copy of another setting, which will not be there to read.
            value = leaf.value
            for name in sorted(self._secret_variables, key=lambda name: -len(os.environ.get(name, ""))):
                if holds_secret(secret := os.environ.get(name, "")) and secret in str(value):
                    value = str(value).replace(secret, f"{FROM_VARIABLE}{name}}}")
            return without_literal_secrets(leaf._replace(value=value), self._secrets)

        values = functools.reduce(operator.getitem, section.split("."), self._resolved)
        return map_leaves(values, shown, section)

    def _stored_values(self) -> dict[str, Any]:
        all_text = str(self._written)

        def shown(leaf: Leaf) -> Any:
            # Text is searched for copies of secrets. A number may equal one by chance, unless `${...}` copies it.
            is_copied = re.search(rf"[{{.]{re.escape(leaf.key.rpartition('.')[2])}\}}", all_text)
            if is_copied and str(leaf.value) in self._secrets and len(str(leaf.value)) >= SHORTEST:
                return REDACTED
            return without_literal_secrets(leaf, self._secrets)

        return map_leaves(self._written, shown)

    def _ask_for_secrets(self, unused: tuple[str, ...]) -> None:
        lacking = [key for key, value in leaves(self._resolved) if REDACTED in str(value)]
        if needed := [key for key in lacking if key.partition(".")[0] not in unused]:
            # A `${...}` copy is filled in with its source.
            written = dict(leaves(self._written))
            keys = [key for key in needed if REDACTED in str(written.get(key))] or needed
            again = " ".join(f"{key}=..." for key in keys)
            raise GymwireError(f"The run's secrets were not stored. Give them again: {again}")


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted key and value of everything in nested dicts and lists."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _fills_in(stored: Any, given: Any, resolved: Any) -> bool:
    """Whether an override is the stored value again, with something in the place of each secret."""
    if given is None or REDACTED not in str(stored):
        return False
    parts = re.split(rf"\$\{{[^{{}}]*{REDACTED}[^{{}}]*\}}|{REDACTED}", stored)
    return any(re.fullmatch(".*".join(map(re.escape, parts)), str(value), re.DOTALL) for value in (given, resolved))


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


def _resolve(values: dict[str, Any], lenient: bool, unused: Collection[str]) -> dict[str, Any]:
    try:
        config = OmegaConf.create(values)
        for key, value in leaves(values):
            may_lack = FROM_VARIABLE in str(value) and (lenient or key.partition(".")[0] in unused)
            if may_lack and OmegaConf.select(config, key, throw_on_resolution_failure=False) is None:
                on_cluster = "ws://set-on-the-cluster" if key.endswith("url") else "1"
                OmegaConf.update(config, key, on_cluster if lenient else REDACTED)
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise GymwireError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None
    return resolved
