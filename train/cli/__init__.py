"""The `gymwire` command, with a module for each of its subcommands."""

import importlib.metadata
import os
import signal
import sys
from pathlib import Path

from ...envs.errors import suggest
from ...workers.allocator import keep_freed_memory
from .usage import COMMANDS, usage


def main(command: str | None = None) -> None:
    arguments = sys.argv[1:]
    if command is None and arguments and arguments[0] in COMMANDS:
        command, *arguments = arguments
    if arguments == ["--version"]:
        return print(importlib.metadata.version("gymwire"))
    asks_for_help = bool({"-h", "--help"} & set(arguments))
    if command is None or asks_for_help:
        # A reader such as `head` may leave early.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        print(usage(command))
        if arguments and not asks_for_help:
            print(f"\nThere is no command {arguments[0]}. {suggest(arguments[0], COMMANDS)}")
        sys.exit(0 if asks_for_help else 2)
    # `python train/run.py` puts train/ on the path, where our modules would hide the user's of the same name.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parents[1]]
    # torch's threads would spin for long between operators, which is many times slower on cores that are shared.
    # OpenMP reads this when torch is first imported.
    os.environ.setdefault("GOMP_SPINCOUNT", "300")
    keep_freed_memory()
    sys.exit(run(command, arguments))


def run(command: str, arguments: list[str]) -> int:
    """The command's exit status."""
    from ..signals import Stopped
    from .display import report_failure

    try:
        return importlib.import_module(f".{command}", __package__).main(arguments)
    except (Exception, KeyboardInterrupt) as error:
        report_failure(error)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    except Stopped as stop:
        return 128 + stop.number
