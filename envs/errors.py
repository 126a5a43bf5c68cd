"""What can go wrong, split into faults of the outside world and mistakes that need a person."""

import difflib
import json
import reprlib
from collections.abc import Iterable

from websockets.exceptions import ConnectionClosed, InvalidHandshake


class GymwireError(Exception):
    """A mistake whose message says what is wrong, where and what to do. Commands print it without a traceback."""


class ProtocolError(GymwireError):
    """A frame broke the wire contract or its schema. Retrying would not help, so training stops."""


class IllegalAction(GymwireError):
    """An action that the Env's `legal_actions` does not allow. It was not sent."""


class ConnectionFault(ConnectionError):
    """The outside world failed. The episode is lost, and the next reset reconnects."""

    def __init__(self, message: str = "the connection failed", kind: str = "dropped") -> None:
        super().__init__(message)
        self.kind = kind


class NoReply(ConnectionFault, TimeoutError):
    """A deadline passed."""


class NoClient(ConnectionFault):
    """Nobody has connected to the address that Gymwire listens at."""

    def __init__(self, message: str = "no client has connected", kind: str = "vacant") -> None:
        super().__init__(message, kind)


class EpisodeRestarted(ConnectionFault):
    """A real-time world began a new episode before the action had a result. The connection is sound.

    `is_whole` says that the old episode was a real one, which has ended with the step before.
    """

    def __init__(self, is_whole: bool = False) -> None:
        super().__init__("the world began a new episode by itself", "restarted")
        self.is_whole = is_whole


FAULTS = (OSError, EOFError, json.JSONDecodeError, ConnectionClosed, InvalidHandshake)


def as_fault(error: Exception, timeout_s: float) -> ConnectionFault:
    """Classify one of `FAULTS`."""
    if isinstance(error, ConnectionFault):
        return error
    if isinstance(error, TimeoutError):
        return NoReply(str(error) or f"no reply within {timeout_s:g} s", "timeout")
    kind = "garbled" if isinstance(error, json.JSONDecodeError) else "dropped"
    return ConnectionFault(f"{type(error).__name__}: {error}", kind)


def suggest(word: object, choices: Iterable[str], otherwise: str | None = None) -> str:
    """A sentence that offers the nearest valid choice, or all of them if none is near."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(str(word), choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"The choices are: {', '.join(choices) or 'none'}." if otherwise is None else otherwise


_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120
_brief.maxdict = 8


def brief(value: object) -> str:
    """A repr that fits in a message."""
    text = _brief.repr(value)
    return text if len(text) <= 240 else f"{text[:160]}..."
