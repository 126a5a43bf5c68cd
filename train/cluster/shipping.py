"""The folder that goes to a cluster: the user's project, and Gymwire as the user has it."""

import contextlib
import inspect
import itertools
import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from pathspec import GitIgnoreSpec

from ...envs.errors import GymwireError
from ..config.job_config import leaves
from ..config.settings import Settings

# Just under Ray's own limit.
MAX_BYTES = 500 * 2**20
_IGNORE_FILES = (".gitignore", ".rayignore")
# Virtual environments, conda environments and run folders.
_BULKY = ("pyvenv.cfg", "conda-meta", "run.json")
_OURS = {f"gymwire/{name}": Path(__file__).parents[2] / name for name in ("conf", "envs", "workers", "train")}


@contextlib.contextmanager
def shipment(*runs: Settings) -> Iterator[Path]:
    """A temporary copy of the current folder, less what is ignored. Call it once the runs' modules are loaded."""
    project, needed = Path.cwd(), _needed_files(runs)
    files, size = [], 0
    for path, is_kept in _walk(project, {}):
        if is_kept:
            files.append(path)
            size += path.stat().st_size
            if size > MAX_BYTES:
                raise GymwireError(
                    f"{project} holds over {MAX_BYTES >> 20} MiB, too much to send. List large files in .rayignore."
                )
        elif missing := [file for file in needed if file.is_relative_to(path)]:
            raise GymwireError(
                f"The job needs {min(missing).relative_to(project)}, which is ignored and would not reach the cluster. "
                f"Take it out of .gitignore, or add the line !/{path.relative_to(project)} to .rayignore."
            )
    with tempfile.TemporaryDirectory(prefix="gymwire-shipment-") as folder:
        for file in files:
            target = folder / file.relative_to(project)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
        packages = _OURS if Path(folder, "sdk").exists() else {**_OURS, "sdk": str(resources.files("sdk"))}
        for name, source in packages.items():
            shutil.copytree(
                source, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
            )
        # As a regular package it hides any Gymwire that a node has installed.
        Path(folder, "gymwire", "__init__.py").touch()
        yield Path(folder)


def _walk(folder: Path, rules: dict[Path, GitIgnoreSpec]) -> Iterator[tuple[Path, bool]]:
    """Each file that is kept, and each file or whole folder that is not."""
    found = filter(Path.is_file, (folder / name for name in _IGNORE_FILES))
    rules = rules | {file: GitIgnoreSpec.from_lines(file.read_text("utf-8-sig").splitlines()) for file in found}
    for entry in sorted(folder.iterdir()):
        # Ray would apply the ignore files again, in its own way.
        if entry.name in (".git", "__pycache__", *_IGNORE_FILES):
            continue
        if _is_ignored(entry, rules):
            yield entry, False
        elif entry.is_file():
            yield entry, True
        elif entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):
            yield from _walk(entry, rules)


def _is_ignored(entry: Path, rules: dict[Path, GitIgnoreSpec]) -> bool:
    """A .rayignore wins over a .gitignore, a deeper file over a higher one, and any rule over the default."""
    for file in sorted(rules, key=lambda file: (file.name, len(file.parts)), reverse=True):
        verdict = rules[file].check_file(entry.relative_to(file.parent).as_posix() + "/" * entry.is_dir()).include
        if verdict is not None:
            return verdict
    return f"{entry.name}.".startswith(".env.") or any(os.path.exists(entry / mark) for mark in _BULKY)


def _needed_files(runs: tuple[Settings, ...]) -> set[Path]:
    """The user's modules that are loaded, their configs, and any file that the settings name."""
    modules = [vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module)]
    found = [file for file in modules if isinstance(file, str) and os.path.isabs(file)]
    found += map(str, Path("conf").glob("**/*.yaml"))
    for settings in runs:
        source = settings.env.id.rpartition(":")[0]
        if source.endswith(".py") and source.startswith(("/", "~", "..")):
            raise GymwireError(
                f"env.id={settings.env.id} will not be found on the cluster. "
                "Run from a folder that holds it, and give a relative path."
            )
        values = leaves(settings.model_dump(include={"env", "algo", "callbacks"}))
        found += _files_named([word for _, value in values for word in _words(str(value))])
    installed = [*_OURS.values(), *map(sysconfig.get_path, ("purelib", "platlib", "stdlib", "scripts"))]
    files = {Path(os.path.abspath(file)) for file in found}
    return {file for file in files if not any(map(file.is_relative_to, installed))}


def _words(text: str) -> list[str]:
    with contextlib.suppress(ValueError):
        return [text, *shlex.split(text)]
    return [text]


def _files_named(words: list[str]) -> list[str]:
    """As in `map.json`, `file.py:Class` or `python -m sim --level=map.json`. An absolute path is one on the nodes."""
    parts = [part for word in words for part in (word, word.rpartition(":")[0], word.partition("=")[2])]
    modules = [word.replace(".", "/") for flag, word in itertools.pairwise(words) if flag == "-m"]
    parts += [module + ending for module in modules for ending in (".py", "/__init__.py", "/__main__.py")]
    return [part for part in parts if os.path.isfile(part) and not os.path.isabs(part)]
