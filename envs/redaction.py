"""Finding and hiding the secrets in connection settings."""

import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote

REDACTED = "<redacted>"

_SECRET_KEY = re.compile(r"^headers$|token$|secret|passw|api_?key|^auth(orization)?$|credential", re.IGNORECASE)
_URL = re.compile(r"\w+://\S+")
_URL_SECRET = re.compile(r"(://[^/@:]*:)([^/]+)(?=@)|([?&][^=&#]*=)([^&#]+)")


def redact(value: Any, hide: Callable[[str], str] = lambda _: REDACTED, *, secret: bool = False) -> Any:
    """A copy without headers, URL passwords, query values, or values whose key looks like `token` or `password`.

    `${...}` interpolations name a secret without holding it, so they stay.
    """

    def hide_literal(text: str) -> str:
        return text if "${" in text else hide(text)

    def hide_in_url(url: re.Match[str]) -> str:
        return _URL_SECRET.sub(lambda part: (part[1] or part[3]) + hide_literal(part[2] or part[4]), url[0])

    if isinstance(value, dict):
        return {
            key: redact(item, hide, secret=secret or bool(_SECRET_KEY.search(str(key)))) for key, item in value.items()
        }
    if isinstance(value, list):
        return [redact(item, hide, secret=secret) for item in value]
    if secret and not isinstance(value, bool | None):
        return hide_literal(str(value))
    return _URL.sub(hide_in_url, value) if isinstance(value, str) else value


def secrets_in(value: Any) -> list[str]:
    """What `redact` would hide, longest first, in the forms that a log might repeat it."""
    found: set[str] = set()

    def note(text: str) -> str:
        found.update((text, unquote(text), text.rpartition(" ")[2]))
        return text

    redact(value, note)
    # Blanking every "1" or "on" would leave no readable message.
    return sorted((text for text in found if len(text) >= 4), key=len, reverse=True)


def scrub(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    return text
