"""The settings that connections with a URL share: the address, a login, headers and certificates."""

import base64
import functools
import ssl
from collections.abc import Sequence
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from ..errors import GymwireError
from ..redaction import redact


def parse_url(info: dict[str, Any], schemes: Sequence[str], listens: bool = False) -> SplitResult:
    """`schemes` are the plain one and the one with TLS. A URL to listen at may lack its host, and have port 0."""
    given = info.get("url")
    try:
        url = urlsplit(str(given))
        if url.scheme in schemes and (url.port is not None if listens else url.hostname and url.port != 0):
            return url
    except ValueError:
        pass
    shown, (plain, secure) = redact({"url": given})["url"], schemes
    forms = f"{plain}://HOST:PORT" if listens else f"{plain}://HOST:PORT or {secure}://HOST"
    advice = " In a login, write / as %2F, ? as %3F and # as %23." if "@" in str(given) else ""
    raise GymwireError(f"env.connection.url must look like {forms}, not {shown}.{advice}")


def without_login(url: SplitResult) -> str:
    return url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()


def headers_of(info: dict[str, Any], url: SplitResult) -> dict[str, str]:
    """With the URL's login as Basic authentication."""
    given = info.get("headers") or {}
    if not isinstance(given, dict) or any("\n" in f"{name}{value}".strip() for name, value in given.items()):
        raise GymwireError("env.connection.headers must map each header's name to a value of one line.")
    headers = {name: str(value).strip() for name, value in given.items()}
    if url.username:
        login = unquote(f"{url.username}:{url.password or ''}").encode()
        headers.setdefault("Authorization", f"Basic {base64.b64encode(login).decode()}")
    return headers


@functools.cache
def tls_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise GymwireError(f"Cannot read certificates from env.connection.ca_file={ca_file}: {error}") from None
