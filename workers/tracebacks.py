"""Showing a bug in the user's code without the frames of ours."""

import traceback
from pathlib import Path

_OUR_FOLDERS = tuple(str(Path(__file__).parents[1] / name) for name in ("envs", "workers", "train"))


def describe_bug(error: BaseException) -> str:
    """The error and its traceback, from where it leaves Gymwire's own code."""
    report = traceback.TracebackException.from_exception(error)
    theirs = [
        frame for frame in report.stack if not frame.filename.startswith(_OUR_FOLDERS) or "examples" in frame.filename
    ]
    report.stack[:] = theirs or report.stack
    return f"{type(error).__name__}: {error}\n{''.join(report.format()).rstrip()}"
