"""Finding the secrets in settings.

A secret is the login or a query value of a URL, or a value under a name that ends in token, secret, password, api key
or the like. The name may be a key, a header, or a command's option or variable. A job adds what it reads from
environment variables.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

REDACTED = "<redacted>"
# A header or query value of this length is taken for a secret under any name.
LONG = 16

_SECRET_NAME = re.compile(
    r"(token|secrets?|pass(wd|word|phrase)|(api|access|secret|private)[-_]?keys?|credentials?|cookies?|authorization"
    r"|(?<![a-z])(auth|pass|pwd|jwt)|(?-i:Auth|Pass))(\.|$)",
    re.IGNORECASE,
)
# A tokenizer's `pad_token=blank`, or a game's `cookies=5`.
_ORDINARY_SETTING = re.compile(
    r"(?s)(.*\.)?((pad|bos|eos|unk|sep|cls|mask)_token=.*"
    r"|(?!\w*(api|access|auth|client)_?(token|secret))\w*(token|secret|cookie|pass)s?=-?\d{1,3}(\.\d+)?)"
)
# A connection has no such settings, so there a looser match does no harm.
_CONNECTION_NAME = re.compile(r"^env\.connection\..*(secret|passw|credential|(token|cookies?)(\.|$))", re.IGNORECASE)
_HEADER = re.compile(r"headers\.\D|^env\.connection\..*headers(\.|$)", re.IGNORECASE)
_SECRET_PARAMETER = re.compile(
    r"(key|sig|signature|session|pass|pwd|auth|jwt|headers)$|secret|passw|credential", re.IGNORECASE
)

_ARGUMENT = re.compile(r"(?<![\w.?&/-])(?!-*no-)(?:([\w.-]+)=|(-[\w.-]+)\s+)", re.IGNORECASE)
_QUOTED_HEADER = re.compile(r"""(?:^|["'])([\w-]+): *([^"'\s][^"']*)""")
_JSON_ENTRY = re.compile(r'"([\w-]+)"\s*:\s*"((?:\\.|[^"\\])+)"')
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|["'](?=\S)|;(?=\S)|[^\s"';])+""")
# After an option: a switch's setting, a shell's variable, or the next option.
_NO_VALUE = re.compile(r"""((?i:true|false)|\$\w+|--[a-z][a-z-]*(=\S*)?)(?![^\s"'])""")
# Up to the colon before a password. An IPv6 address has colons too. A port before a path with an @ looks alike.
_USER = re.compile(r"(?!\[[\da-fA-F:]+\])[^/:?\s]*:(?!(?:%port%|\0+)[/?])")
_QUERY_ITEM = re.compile(r"[?&](?:([^=&#]*)=(?=[^=&]))?([^&]+)")


class Leaf(NamedTuple):
    """A single value in nested settings. In a list, which may be a command, it has a `word_before`."""

    key: str
    value: Any
    word_before: str | None = None


class Span(NamedTuple):
    """Where a text holds a secret. An unsure one, as in `?game=cartpole`, is hidden there and nowhere else."""

    start: int
    end: int
    is_sure: bool = True


def redact(value: Any, key: str = "") -> Any:
    """A copy of a setting, or of nested settings, without what the rule calls a secret."""

    def redacted(leaf: Leaf) -> Any:
        spans = list(secret_spans(leaf))
        return blank(str(leaf.value), spans) if spans else leaf.value

    return map_leaves(value, redacted, key)


def secrets_in(value: Any, key: str = "") -> set[str]:
    """What `redact` would hide and is surely a secret."""
    found: set[str] = set()

    def note(leaf: Leaf) -> None:
        found.update(str(leaf.value)[start:end] for start, end, is_sure in secret_spans(leaf) if is_sure)

    map_leaves(value, note, key)
    return {text for text in found if REDACTED not in text}


def map_leaves(value: Any, change: Callable[[Leaf], Any], key: str = "", word_before: str | None = None) -> Any:
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        return {name: map_leaves(item, change, f"{prefix}{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [
            map_leaves(item, change, f"{prefix}{at}", str(value[at - 1]) if at else "") for at, item in enumerate(value)
        ]
    return change(Leaf(key, value, word_before))


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secret_spans(leaf: Leaf) -> Iterator[Span]:
    """The rule itself. Spans may overlap, where a text can be read in several ways."""
    if isinstance(leaf.value, bool | None) or leaf.key.endswith(("_target_", "_object_")):
        return
    text = str(leaf.value)
    for span in (*_named_span(leaf.key, text), *_url_spans(leaf.key, text), *_command_spans(text, leaf.word_before)):
        if text[span.start : span.end] not in ("", "%index%", "%port%"):
            yield span


def _named_span(key: str, text: str) -> Iterator[Span]:
    if (
        _CONNECTION_NAME.search(key)
        or (is_secret_name(key) and not _ORDINARY_SETTING.fullmatch(f"{key}={text}"))
        or (key.lower().endswith("key") and len(text) >= LONG and re.fullmatch(r"(?=.*\d)[\w+/=-]+", text))
    ):
        yield Span(0, len(text))
    elif _HEADER.search(key):
        yield Span(0, len(text), _is_sure(key.rstrip(".0123456789"), text))


def _is_sure(name: str, text: str) -> bool:
    """Headers and queries often hold something ordinary."""
    return len(text) >= LONG or is_secret_name(name) or bool(_SECRET_PARAMETER.search(name))


def _url_spans(key: str, text: str) -> Iterator[Span]:
    lacks_scheme = "://" not in text and re.search(r"(^|\.)url(\.\d+)?$", key)
    for url in re.finditer(r"^()(?=(\S*))" if lacks_scheme else r"\b(\w+)://(?=(\S*))", text):
        start, end = url.span(2)
        # Only within a longer text does a space end a password.
        login_end = end if url.start() else len(text)
        query_from = start
        if user := _USER.match(text, start, login_end):
            # A password may hold any character, so each @ may be the one that ends it.
            ends = [at for at in range(user.end(), login_end) if text[at] == "@"]
            yield from (Span(user.end(), at) for at in ends)
            first_part = re.split(r"[/?#@]", text[user.end() :])[0]
            if ends and not first_part.isdigit():
                # A parser takes this for the port, and quotes it in its error.
                yield Span(user.end(), user.end() + len(first_part))
                query_from, end = ends[0], ends[-1] + len(text[ends[-1] :].split()[0])
        # In a storage URL, such as abfs://container@account, a lone name is not a login.
        if url[1] not in ("abfs", "abfss", "az", "oci") and (lone := re.match(r"[^/@:?]+(?=:?@)", url[2])):
            yield Span(start, start + lone.end())
        for item in _QUERY_ITEM.finditer(text, query_from, end):
            for value in (item[2], item[2].partition("#")[0]):
                yield Span(item.start(2), item.start(2) + len(value), _is_sure(item[1] or "", value))


def _command_spans(text: str, word_before: str | None) -> Iterator[Span]:
    option = _ARGUMENT.fullmatch(f"{word_before} ")
    if option and is_secret_name(option[2]) and not _NO_VALUE.match(text):
        yield Span(0, len(text))
    for argument in _ARGUMENT.finditer(text):
        start, name = argument.end(), argument[1] or argument[2]
        if not is_secret_name(name.rpartition(".")[2]) or _NO_VALUE.fullmatch(text[start:].strip("\"'")):
            continue
        if (word := _SHELL_WORD.match(text, start)) and not _NO_VALUE.fullmatch(word[0].strip("\"'")):
            yield Span(*word.span())
            # A list's item, or a quote that opens before the option, makes one word of it, spaces and all.
            opening = text[: argument.start()][-1:]
            if argument[1] and not opening and word_before is not None:
                yield Span(start, len(text))
            elif argument[1] and name.startswith("-") and opening in ("'", '"') and opening in text[start:]:
                yield Span(start, text.index(opening, start))
    for header in _QUOTED_HEADER.finditer(text):
        # Without any space it may be an import path.
        if is_secret_name(header[1]) and " " in header[0] and not _NO_VALUE.search(header[2]):
            yield Span(*header.span(2))
    for entry in _JSON_ENTRY.finditer(text):
        yield from (Span(*entry.span(2)) for _ in _named_span(entry[1], entry[2]))


def blank(text: str, spans: Iterable[Span]) -> str:
    pieces, done = [], 0
    for start, end, _ in sorted(spans):
        if start > done or not pieces:
            pieces += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join([*pieces, text[done:]])
