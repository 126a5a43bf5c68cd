"""Finding and hiding the secrets in connection settings."""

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
# In a command: --token X, --password=X or API_KEY=X.
_NAME = r"(?:[a-z\d]+[-_])*(?:token|secret|passw(?:or)?d|(?:api|access|secret)[-_]?key)"
_OPTION = re.compile(rf"--?{_NAME}", re.IGNORECASE)
_ARGUMENT = re.compile(
    rf"""(?<!\S)(-*{_NAME}=|--?{_NAME}\s+(?!-))(["']?)((?<=")[^"]+|(?<=')[^']+|[^\s"']\S*)""", re.IGNORECASE
)
_URL = re.compile(r"\w+://\S+")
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

    def walk(item: Any, key: str, under: str | None) -> Any:
        under = under or (key if keys.search(key) else None)
        if isinstance(item, dict):
            return {name: walk(each, str(name), under) for name, each in item.items()}
        if isinstance(item, list):
            options = [word if _OPTION.fullmatch(word) else None for word in map(str, item)]
            return [walk(each, key, under or option) for each, option in zip(item, [None, *options], strict=False)]
        if under and not isinstance(item, bool | None):
            return hidden(str(item), key if under.lower().endswith("headers") else None)
        if not isinstance(item, str):
            return item
        if key == "url" and "://" not in item:
            return in_url(f"ws://{item}").removeprefix("ws://")
        text = _ARGUMENT.sub(lambda word: word[1] + word[2] + hidden(word[3]), item)
        return _URL.sub(lambda url: in_url(url[0]), text)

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
