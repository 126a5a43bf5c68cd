"""Who may connect to an address that Gymwire listens at."""

import hmac
import ipaddress
from typing import Any

from ..errors import GymwireError, brief


class Admission:
    """The `token` and `origins` of a listening connection."""

    def __init__(self, info: dict[str, Any], host: str) -> None:
        token, origins = info.get("token"), info.get("origins") or []
        if token is True or token == "" or isinstance(token, dict | list):
            raise GymwireError("env.connection.token must be the text that clients present, or false.")
        if token is None and not _is_loopback(host):
            raise GymwireError(
                f"Other machines can reach {host}, so listening there needs env.connection.token=SECRET. "
                "To let anybody in, set env.connection.token=false."
            )
        self.token = None if token is None or token is False else str(token)
        origins = origins if isinstance(origins, list) else [origins]
        # YAML reads the origin `null`, which a page from a file has, as no value.
        self._origins = {"null" if each is None else str(each).lower().rstrip("/") for each in origins}
        for origin in self._origins - {"null", "file:"}:
            if origin.count("/") != 2 or "://" not in origin or "*" in origin:
                raise GymwireError(
                    f"env.connection.origins holds {brief(origin)}. Write each whole, as in http://localhost:8000."
                )
        self._host = host

    def is_token(self, shown: object) -> bool:
        return bool(self.token) and hmac.compare_digest(ascii(str(shown)), ascii(self.token))

    def allows_origin(self, origin: str, port: int) -> bool:
        """Some client libraries name the very address that they dial. No page comes from there."""
        own = {f"http://{host}:{port}" for host in (self._host, "127.0.0.1", "localhost", "[::1]")}
        return origin.lower().rstrip("/") in self._origins | own


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
