"""The rule for secrets in a config with `${...}`, which names a secret without holding it."""

import os
import re
from collections.abc import Collection
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...envs.redaction import LONG, REDACTED, Leaf, Span, blank, is_secret_name, map_leaves, secret_spans, secrets_in
from ...envs.scrubbing import occurrences

FROM_VARIABLE = "${oc.env:"

_VARIABLE = re.compile(r"""\$\{\s*oc\.env:\s*['"]?(\w+)['"]?""")
_WITH_DEFAULT = re.compile(
    _VARIABLE.pattern + r"""\s*,\s*(?P<default>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?:\\.|[^{}\\])*?)\s*\}"""
)
_INNERMOST = re.compile(r"(?<!\\)\$\{[^{}]*\}")
# Messages must show these, and no run loads without them.
_NAMES_CODE_OR_PLACE = re.compile(
    r"output|device|env\.id|ray\.address|algo\.policy|algo\..*_(class|fn)|.*\._(target|object)_"
)
_NUMBER_OR_SWITCH = re.compile(r"(lin_|auto_)?[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d{1,3})?|true|false|null|auto", re.I)
_ADDRESS = re.compile(r"(localhost|\d+(\.\d+){3})(:\d+)?")
_SENT_OUTSIDE = ("env.connection", "env.launch", "env.kwargs", "storage")


def secrets_in_variables(leaf: Leaf) -> dict[str, set[str]]:
    """For each variable that a setting names, the secrets in its value."""
    key, text, found = leaf.key, str(leaf.value), {}
    for use in _VARIABLE.finditer(text):
        name, value = use[1], os.environ.get(use[1], "")
        is_host = re.fullmatch(r"[\w.:-]+", value) and (
            key.endswith(".host")
            or name.upper().endswith(("HOST", "HOSTNAME"))
            or (re.search(r"://([^/\s]*@)?$", text[: use.start()]) and not re.match(r"[^/\s]*@", text[use.end() :]))
        )
        is_local = not key.startswith(_SENT_OUTSIDE)
        # For the outside, a long number may be a PIN.
        is_number = _NUMBER_OR_SWITCH.fullmatch(value) and (is_local or not re.search(r"(?<![.\d])\d{6}", value))
        is_path = is_local and os.path.isabs(value) and os.path.exists(value)
        is_ordinary = is_host or is_number or is_path or _ADDRESS.fullmatch(value)
        secrets = secrets_in(value, name)
        if re.fullmatch(r"\w+://\S+", value):
            path = value.partition("?")[0].split("/")[3:] if key != "storage" else []
            secrets |= {segment for segment in path if len(segment) >= LONG}
        elif value and not (is_ordinary or _NAMES_CODE_OR_PLACE.fullmatch(key)):
            secrets.add(value)
        found[name] = found.get(name, set()) | secrets
    return found


def without_literal_secrets(leaf: Leaf, secrets: Collection[str]) -> Any:
    """A setting as it was written, but for its own literal secrets and any copy of `secrets`."""
    text = str(leaf.value)
    # With each ${...} masked, the rule sees the literal text around it, at the same positions.
    masked = _WITH_DEFAULT.sub(_mask, text)
    while _INNERMOST.search(masked):
        masked = _INNERMOST.sub(_mask, masked)
    spans = list(secret_spans(leaf._replace(value=masked) if isinstance(leaf.value, str) else leaf))
    hidden = [span for span in spans if _is_literal(text, masked, span)]
    if isinstance(leaf.value, str) and not _NAMES_CODE_OR_PLACE.fullmatch(leaf.key):
        hidden += [span for span in occurrences(masked, secrets) if "\0" not in masked[span.start : span.end]]
    if not isinstance(leaf.value, str) and not hidden:
        return leaf.value

    def without_default(use: re.Match[str]) -> str:
        default = use["default"]
        bare = default[1:-1] if default.startswith(("'", '"')) else default
        is_secret = is_secret_name(use[1]) or any(span.start <= use.start() < span.end for span in spans)
        shown = without_literal_secrets(Leaf("password" if is_secret else leaf.key, bare), secrets)
        quote = '"' if default.startswith('"') else "'"
        return use[0] if shown == bare or default == "null" else f"{FROM_VARIABLE}{use[1]},{quote}{shown}{quote}}}"

    uses = [use for use in _WITH_DEFAULT.finditer(text) if not any(s.start <= use.start() < s.end for s in hidden)]
    # From the right, so that the positions on the left stay true.
    for use in reversed(uses):
        shown = without_default(use)
        shift = len(shown) - len(use[0])
        text = text[: use.start()] + shown + text[use.end() :]
        hidden = [Span(s.start + shift, s.end + shift) if s.start >= use.end() else s for s in hidden]
    return blank(text, hidden)


def _mask(interpolation: re.Match[str]) -> str:
    return "\0" * len(interpolation[0])


def _is_literal(text: str, masked: str, span: Span) -> bool:
    """`Bearer ${oc.env:T}` holds no secret, and `hunter2-${seed}` does."""
    around = masked[span.start : span.end]
    if "\0" not in around:
        return True
    has_variable = _VARIABLE.search(text, span.start, span.end)
    return span.is_sure and not has_variable and not re.fullmatch(r"(\w+[ =])?\W*", around)


def with_variables(stored: dict[str, Any]) -> dict[str, Any]:
    """Stored settings with their variables read. One that is not set gives `REDACTED`."""

    def read(leaf: Leaf) -> Any:
        if not _VARIABLE.search(str(leaf.value)):
            return leaf.value
        try:
            value = OmegaConf.select(OmegaConf.create(stored), leaf.key)
        except OmegaConfBaseException:
            return REDACTED
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value

    return map_leaves(stored, read)
