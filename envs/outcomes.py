"""The keys that a frame carries beside its message: the reward and the two endings."""

import difflib
import re

from .env import Env
from .errors import ProtocolError, brief
from .messages import Frame

# By what is left of a key without its case, its separators and a leading "is" or "has".
_MEANT = {
    "reward": "reward",
    **dict.fromkeys(("terminated", "termination", "terminal", "done"), "terminated"),
    **dict.fromkeys(("truncated", "truncation"), "truncated"),
}


def flag(frame: Frame, key: str) -> bool:
    value = frame.get(key)
    if value not in (None, False, True):
        raise ProtocolError(f'A frame\'s "{key}" must be true or false, not {brief(value)}.')
    return bool(value)


def refuse_near_misses(frame: Frame, env: Env) -> None:
    """For the reply to a step. An ignored `Terminated` would leave every episode running."""
    fields = env.observes()[frame["observe_type"]].model_fields
    declared = {*fields, *(str(field.validation_alias) for field in fields.values())}
    for key in frame.keys() - declared:
        stem = re.sub(r"^(is|has)", "", re.sub(r"[^a-z]", "", str(key).lower()))
        # Too many words are one letter from "done".
        for nearest in [stem] if stem in _MEANT else difflib.get_close_matches(stem, _MEANT.keys() - {"done"}, 1, 0.85):
            meant = _MEANT[nearest]
            if meant not in frame and not callable(getattr(env, meant, None)):
                raise ProtocolError(
                    f'A frame has the key {brief(key)}, which would be ignored. Did you mean "{meant}"? Send that, '
                    f"define {type(env).__name__}.{meant}, or declare the key as a field of the message."
                )
