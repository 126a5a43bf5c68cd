"""The folder that goes to a cluster: the user's project, and Gymwire as the user has it."""

import contextlib
import inspect
import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from ..envs.errors import GymwireError
from .config.job_config import leaves
from .config.settings import Settings

# Ray's own limit.
MAX_BYTES = 500 * 2**20
_IGNORE_FILES = (".gitignore", ".rayignore")
_NEVER = {".git", "__pycache__", ".env", *_IGNORE_FILES}
_OURS = Path(__file__).parents[1]
_PACKAGES = ("conf", "envs", "workers", "train")


@contextlib.contextmanager
def shipment(settings: Settings | None) -> Iterator[Path]:
    """A temporary copy of the current folder, less what git ignores. Call it after the settings' modules are loaded."""
    project = Path.cwd()
    files, size = set(), 0
    for file in _kept_files(project, []):
        files.add(file)
        size += file.stat().st_size
        if size > MAX_BYTES:
            raise GymwireError(
                f"{project} holds over {MAX_BYTES >> 20} MiB, too much to send. List large files in .rayignore."
            )
    for needed in sorted(_needed_files(project, settings) - files):
        raise GymwireError(
            f"The job needs {needed.relative_to(project)}, but .gitignore or .rayignore keeps it from being sent to the "
            f"cluster. Stop ignoring it, or add the line !{needed.relative_to(project)} to .rayignore."
        )
    with tempfile.TemporaryDirectory(prefix="gymwire-shipment-") as folder:
        for file in files:
            target = Path(folder, file.relative_to(project))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
        for package in _PACKAGES:
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(_OURS / package, Path(folder, "gymwire", package), ignore=ignore, dirs_exist_ok=True)
        # As a regular package it hides any Gymwire that a node has installed.
        Path(folder, "gymwire", "__init__.py").touch()
        if not Path(folder, "sdk").exists():
            import sdk  # pyright: ignore[reportMissingImports]

            shutil.copytree(Path(sdk.__path__[0]), Path(folder, "sdk"), ignore=shutil.ignore_patterns("__pycache__"))
        yield Path(folder)


def _kept_files(folder: Path, rules: list[tuple[Path, GitIgnoreSpec]]) -> Iterator[Path]:
    found = [folder / name for name in _IGNORE_FILES if (folder / name).is_file()]
    rules = [*rules, *((folder, GitIgnoreSpec.from_lines(file.read_text("utf-8-sig").splitlines())) for file in found)]
    for entry in sorted(folder.iterdir()):
        slash = "/" if entry.is_dir() else ""
        verdicts = [spec.check_file(entry.relative_to(base).as_posix() + slash).include for base, spec in rules]
        if entry.name in _NEVER or next((verdict for verdict in reversed(verdicts) if verdict is not None), False):
            continue
        if entry.is_file():
            yield entry
        elif slash and not any((entry / mark).exists() for mark in ("pyvenv.cfg", "conda-meta", "run.json")):
            is_loop = entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())
            yield from () if is_loop else _kept_files(entry, rules)


def _needed_files(project: Path, settings: Settings | None) -> set[Path]:
    """The project's modules that are loaded, its configs, and any file in it that the settings name."""
    installed = [Path(sysconfig.get_path(name)) for name in ("purelib", "platlib", "stdlib", "scripts")]
    installed += [_OURS / package for package in _PACKAGES]
    candidates = [vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module)]
    candidates = [file for file in candidates if isinstance(file, str) and os.path.isabs(file)]
    candidates += project.glob("conf/**/*.yaml")
    for key, value in leaves(settings.model_dump(include={"env", "algo", "callbacks"})) if settings else ():
        if isinstance(value, str):
            words = [value]
            with contextlib.suppress(ValueError):
                words += shlex.split(value)
            named = [
                part
                for word in words
                for part in (word, word.rpartition(":")[0], word.partition("=")[2])
                if os.path.isfile(part)
            ]
            if key == "env.id" and named and (os.path.isabs(named[0]) or named[0].startswith("..")):
                raise GymwireError(
                    f"env.id={value} will not be found on the cluster. Run from a folder that holds it, and give a relative path."
                )
            candidates += [project / name for name in named if not os.path.isabs(name)]
    files = {Path(os.path.normpath(file)) for file in candidates}
    return {file for file in files if file.is_relative_to(project) and not any(map(file.is_relative_to, installed))}
