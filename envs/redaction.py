"""Finding and hiding the secrets in connection settings."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote

REDACTED = "<redacted>"
# A header or query value of this length is taken for a secret under any name.
LONG = 16

_SECRET_KEY = re.compile(
    r"headers$|token$|secret|passw|(api|access|private)[-_]?key$|^auth(orization)?$|credential|cookies?$", re.IGNORECASE
)
# An env's own arguments may well be called `secret_number` or `pad_token`.
SECRET_ARGUMENT = re.compile(
    r"(^|[-_])(passw(or)?d|(api|access|secret)[-_]?key|(api|access|auth)[-_]?token|client[-_]?secret)$", re.IGNORECASE
)
_SECRET_PARAMETER = re.compile(r"(key|sig|signature|session|pass|pwd|auth|authorization|jwt)$", re.IGNORECASE)
# In a command: --token X, --password=X or API_KEY=X, but not --no-token, nor a value that is a switch or a variable.
_NAME = r"(?!-*no-)[\w.-]*(?:token|secret|passw(?:or)?d|(?:api|access|secret)[-_]?key)"
_NO_VALUE = r"(?!(?:true|false|\$\w+)(?![^\s\"']))"
_OPTION = re.compile(rf"(?=-){_NAME}", re.IGNORECASE)
_ARGUMENT = re.compile(
    rf"""(?<![\w.?&/-])({_NAME}=|(?=-){_NAME}\s+(?!-))(["']?){_NO_VALUE}"""
    r"""((?<=")[^"]+|(?<=')[^']+|[^\s"']*[^\s"';])""",
    re.IGNORECASE,
)
_URL = re.compile(r"\b\w+://\S+")
_PASSWORD = re.compile(r"(://(?:\$\{[^}]*\}|[^/@:])*+:)([^/]+)(?=@)")
# In a storage URL, such as abfs://container@account, a lone name is not a login.
_LONE_LOGIN = re.compile(r"^((?:wss?|https?|tcp)://)([^/@:?]+)(?=:?@)")
_QUERY_ITEM = re.compile(r"([?&](?:([^=&#]*)=(?=[^=&#]))?)([^&#]+)")
_NOT_LITERAL = re.compile(r"\$\{|^%(index|port)%$")

# Given a hidden text, and whether it is surely a secret, returns what to show in its place.
Hide = Callable[[str, bool], str]


def redact(value: Any, hide: Hide = lambda *_: REDACTED, keys: re.Pattern[str] = _SECRET_KEY) -> Any:
    """A copy without URL logins, query values, a command's secret options, or what is under one of the `keys`.

    `${...}` interpolations name a secret without holding it, so they stay, as `%index%` and `%port%` do.
    """

    def hidden(text: str, name: str | None = None) -> str:
        """`name` is that of a header or query item, which often holds something ordinary."""
        is_sure = name is None or len(text) >= LONG or _SECRET_KEY.search(name) or _SECRET_PARAMETER.search(name)
        return text if _NOT_LITERAL.search(text) else hide(text, bool(is_sure))

    def in_url(url: str) -> str:
        for login in (_PASSWORD, _LONE_LOGIN):
            url = login.sub(lambda part: part[1] + hidden(part[2]), url)
        return _QUERY_ITEM.sub(lambda item: item[1] + hidden(item[3], item[2] or ""), url)

    def in_words(before: Any, word: Any) -> Any:
        """In a list, an option's value is a whole word, spaces and all."""
        name, sign, rest = str(word).partition("=")
        if sign and _OPTION.fullmatch(name):
            return f"{name}={hidden(rest)}"
        is_value = _OPTION.fullmatch(str(before)) and re.match(f"(?!-){_NO_VALUE}", str(word), re.IGNORECASE)
        return hidden(str(word)) if is_value else word

    def walk(item: Any, key: str, under: str | None) -> Any:
        under = under or (key if keys.search(key) else None)
        if isinstance(item, dict):
            return {name: walk(each, str(name), under) for name, each in item.items()}
        if isinstance(item, list):
            return [walk(in_words(*pair), key, under) for pair in itertools.pairwise(["", *item])]
        if under and not isinstance(item, bool | None):
            return hidden(str(item), key if under.lower().endswith("headers") else None)
        if not isinstance(item, str):
            return item
        if key == "url" and "://" not in item:
            return in_url(f"ws://{item}").removeprefix("ws://")
        text = _URL.sub(lambda url: in_url(url[0]), item)
        return _ARGUMENT.sub(lambda word: word[1] + word[2] + hidden(word[3]), text)

    return walk(value, "", None)


def secrets_in(value: Any, keys: re.Pattern[str] = _SECRET_KEY) -> set[str]:
    """What `redact` would hide and is surely a secret, in the forms that a log might repeat it."""
    found: set[str] = set()

    def note(text: str, is_sure: bool) -> str:
        if is_sure:
            found.update((text, unquote(text), re.sub(r"^\w+ (?=\S+$)", "", text)))
        return text

    redact(value, note, keys)
    # Blanking every "1" or "on" would leave no readable message.
    return {text for text in found if len(text) >= 4}


def scrub(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text
