"""The run folder: where it goes, who may write it, and how files in it are replaced."""

import contextlib
import itertools
import json
import os
import re
import shutil
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from ...envs.errors import GymwireError
from .history import History

FORMAT = 2
MODEL = "model.zip"
LOCK = ".lock"
DAMAGED = ".damaged"
_INCOMING = ".incoming"
# All that a job which never got to train leaves behind. Such a folder may be used again.
_LEFTOVERS = {LOCK, _INCOMING, "simulators"}


def runs_root() -> Path:
    """Ray deletes a job's working directory when it likes, so results never go there."""
    if named := os.environ.get("GYMWIRE_RUNS"):
        return Path(named)
    return Path.home() / "gymwire-runs" if _is_evictable(Path.cwd()) else Path("runs")


def durable(path: str) -> Path:
    """Where a path that the user gave leads."""
    given = Path(path).expanduser()
    if not _is_evictable(given.absolute()):
        return given
    return runs_root() / (given.relative_to(Path.cwd()) if given.is_absolute() else given)


def _is_evictable(path: Path) -> bool:
    return "working_dir_files" in path.parts


def new_path(label: str) -> Path:
    """Claim an unused name under the runs folder."""
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{re.sub(r'[^A-Za-z0-9_-]+', '-', label).strip('-').lower()}"
    runs_root().mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        path = runs_root() / (name if attempt == 1 else f"{name}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            return path
    raise AssertionError


def refuse_existing(path: Path) -> None:
    if path.exists() and (not path.is_dir() or {entry.name for entry in path.iterdir()} - _LEFTOVERS):
        advice = f"Continue it with resume={path}, or" if (path / "run.json").exists() else "Please"
        raise GymwireError(f"output={path} already exists, and is never overwritten. {advice} choose another.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        with contextlib.suppress(OSError):
            os.fsync(folder)
        os.close(folder)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, data: Any) -> None:
    write_text(path, json.dumps(data, indent=2, ensure_ascii=False) + "\n")


def check_format(version: Any, where: object) -> None:
    if version not in range(1, FORMAT + 1):
        raise GymwireError(f"{where} has format {version}, and this Gymwire reads up to {FORMAT}. Upgrade Gymwire.")


def read_about(file: Path, where: object) -> dict[str, Any]:
    """The contents of a run.json. `where` names its run in errors."""
    try:
        about = json.loads(file.read_bytes())
    except ValueError as error:
        raise GymwireError(f"The run.json of {where} is damaged: {error}") from None
    check_format(about.get("format"), where)
    return about


def checkpoint_steps(name: str) -> int | None:
    """The step count of the checkpoint with this path in a run folder, or None for any other file."""
    match = re.fullmatch(r"checkpoints/([0-9]+)\.zip", name)
    return int(match[1]) if match else None


class RunFolder:
    """The folder of one run, and the places of its files."""

    def __init__(self, path: Path) -> None:
        self.shown, self.path = path, path.absolute()
        self.config = self.path / "config.yaml"
        self.last, self.best = self.path / "policy" / MODEL, self.path / "best" / MODEL

    def about(self) -> dict[str, Any]:
        """`format`, the `project` folder that the run was started from, its `history` and whether `env_pays`."""
        if not (self.path / "run.json").is_file():
            reason = "it has no run.json" if self.path.exists() else "it does not exist"
            raise GymwireError(f"{self.shown} is not a run folder: {reason}.")
        return read_about(self.path / "run.json", self.shown)

    def describe(self, config: str) -> None:
        """Record that this process trains on from the newest checkpoint, or from the start, with this config."""
        if checkpoints := self.checkpoints():
            history = History.of(self.about()).branched_at(int(checkpoints[-1].stem) + 1)
        else:
            history = History().branched_at(0)
        write_text(self.config, config)
        self.amend(format=FORMAT, project=os.getcwd(), history=history.to_json())

    def amend(self, **facts: Any) -> None:
        """Set entries of run.json."""
        about = self.about() if (self.path / "run.json").exists() else {}
        if about | facts != about:
            write_json(self.path / "run.json", about | facts)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system lifts the lock when its holder dies, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise GymwireError(
                f"Another process is writing {self.shown}. Stop it first, or use another folder."
            ) from None
        with lock:
            for partial in self.path.glob("**/.*.partial"):
                partial.unlink()
            shutil.rmtree(self.path / _INCOMING, ignore_errors=True)
            try:
                yield
            finally:
                if {entry.name for entry in self.path.iterdir()} <= {LOCK}:
                    (self.path / LOCK).unlink(missing_ok=True)
                    with contextlib.suppress(OSError):
                        self.path.rmdir()

    @contextlib.contextmanager
    def receiving(self) -> Iterator[Path]:
        """A place to fetch files to. They enter the folder only once all have come."""
        incoming = self.path / _INCOMING
        yield incoming
        for file in [file for file in incoming.rglob("*") if file.is_file()]:
            target = self.path / file.relative_to(incoming)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
        shutil.rmtree(incoming)

    def clear(self) -> None:
        """Remove the run, so that the folder may be used again. Simulators' output stays, since errors point to it."""
        for entry in list(self.path.iterdir()):
            if entry.name not in _LEFTOVERS - {_INCOMING}:
                remove = shutil.rmtree if entry.is_dir() else os.unlink
                remove(entry)

    def checkpoint(self, steps: int) -> Path:
        return self.path / "checkpoints" / f"{steps:012d}.zip"

    def checkpoint_files(self) -> list[Path]:
        """Sound or not, oldest first."""
        files = self.path.glob("checkpoints/*")
        return sorted(file for file in files if checkpoint_steps(f"checkpoints/{file.name}") is not None)

    def checkpoints(self) -> list[Path]:
        """The whole ones, oldest first. This is a quick look: a resume reads them through, and renames damaged ones."""
        return list(filter(zipfile.is_zipfile, self.checkpoint_files()))
