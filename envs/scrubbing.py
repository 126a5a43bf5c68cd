"""Keeping known secrets and control codes out of text that is printed or stored."""

import contextlib
import functools
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from .redaction import Span, blank

# Everything that has been a secret in this process.
SECRETS: set[str] = set()
# Blanking every "1" or "on" would leave no readable message.
SHORTEST = 4

_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_CONTROL = re.compile(f"[{_CONTROLS}]")
# What quoting, colouring or line breaks may put between two characters of a secret, as it is or as a repr shows it.
_FILLER = re.compile(
    r"(?:(?:\x1b|\\x1b|\\u001b)\[[0-9;]*[A-Za-z]|\\(?:x[0189][0-9a-f]|u(?:00[01]|20[026])[0-9a-f]|[nrt])"
    rf"""|[\\'"\n\t\u200b-\u200f{_CONTROLS}])"""
)


def printable(text: str) -> str:
    """Text that may come from the outside, as it can be shown or logged: with no known secret and no control code."""
    return escape_controls(scrub(text))


def escape_controls(text: str) -> str:
    """They are spelled out and not dropped, so that what lay on their two sides never joins."""
    if text.isprintable():
        return text
    return _CONTROL.sub(lambda code: ascii(code[0])[1:-1], text.replace("\r\n", "\n"))


def holds_secret(text: str) -> bool:
    """Whether a secret that this process knows is anywhere in the text."""
    return any(occurrences(text, SECRETS))


def is_secret(value: Any) -> bool:
    """The same for a single value. A short number is too likely to equal a secret by chance."""
    if isinstance(value, str):
        return value in SECRETS or holds_secret(value)
    return not isinstance(value, bool | None) and len(str(value)) >= SHORTEST and str(value) in SECRETS


def scrub(text: str, secrets: Iterable[str] = SECRETS) -> str:
    return blank(text, occurrences(text, secrets))


def occurrences(text: str, secrets: Iterable[str]) -> Iterator[Span]:
    """Where the text repeats one of the secrets: whole, encoded, with filler in it, or cut short by a "..."."""
    forms = [form for secret in tuple(secrets) for form in _forms(secret)]
    yield from _matches(text, forms)
    if forms and _FILLER.search(text):
        bare_forms = [bare for form in forms if len(bare := _FILLER.sub("", form)) >= SHORTEST]
        if found := list(_matches(_FILLER.sub("", text), bare_forms)):
            skipped = {at for filler in _FILLER.finditer(text) for at in range(*filler.span())}
            places = [at for at in range(len(text)) if at not in skipped]
            yield from (Span(places[span.start], places[span.end - 1] + 1) for span in found)


def _matches(text: str, forms: list[str]) -> Iterator[Span]:
    cuts = [cut.span() for cut in re.finditer(r"(?<!\.)\.\.\.|\.\.\.(?!\.)", text)]
    for form in forms:
        yield from (Span(*found.span()) for found in re.finditer(re.escape(form), text))
        for before, after in cuts:
            head = text.find(form[:SHORTEST], max(before - len(form), 0), before)
            if head >= 0 and form.startswith(text[head:before]):
                yield Span(head, before)
            tail = text.rfind(form[-SHORTEST:], after, after + len(form))
            if tail >= 0 and form.endswith(text[after : tail + SHORTEST]):
                yield Span(after, tail + SHORTEST)


@functools.cache
def _forms(secret: str) -> set[str]:
    """The ways in which a log might repeat a secret."""
    plain = {secret, _FILLER.sub("", secret), *secret.splitlines()}
    with contextlib.suppress(ValueError):
        plain.add(" ".join(shlex.split(secret)))
    plain |= set(map(unquote, plain))
    plain |= {re.sub(r"^\w+ (?=\S+$)", "", text) for text in plain}
    forms: set[str] = set()
    for text in plain:
        if len(text) >= SHORTEST:
            raw = text.encode(errors="replace")
            forms |= {text, quote(raw, safe=""), quote_plus(raw), json.dumps(text)[1:-1], repr(raw)[2:-1]}
    return forms
