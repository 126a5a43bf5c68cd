"""A copy of the run folder at a URL, through fsspec.

Uploads are numbered. Each stages its files under `.uploads/`, commits by creating the file `.uploads/NUMBER`, and then
moves them into place. Only one writer can create that file, so of two live runs exactly one goes on. A committed file
counts even while it is staged, and the next writer moves it, so a writer that dies leaves nothing to wait for.
"""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ....envs.errors import GymwireError
from ....envs.redaction import redact
from ..folder import DAMAGED, durable, replacing

UPLOADS = ".uploads"
# A live run may remove a file between our listing and our reading.
_READ_ATTEMPTS = 3


class StorageTaken(GymwireError):
    """Another run has written to the URL. No later upload of this one can succeed."""


class Commit(NamedTuple):
    """An upload that counts. The names of its staged files start with `prefix`, which holds its writer's id."""

    number: int
    prefix: str


_NO_COMMIT = Commit(0, "")


def is_url(place: str) -> bool:
    return "://" in place


class Mirror:
    """One process's handle on a URL. It overwrites only what it saw at its first look, and its own uploads."""

    def __init__(self, url: str) -> None:
        self.url = url
        with self._errors("open"):
            self._files, self._root = fsspec.url_to_fs(url if is_url(url) else str(durable(url)))
        self._root = self._root.rstrip("/")
        self._is_local = isinstance(self._files, LocalFileSystem)
        # What `resume=` must be given. It would take a plain path for a run folder.
        self.source = redact(url) if is_url(url) else f"file://{self._root}"
        self._writer = secrets.token_hex(8)
        self._first_seen: Commit | None = None
        self._sent: dict[str, tuple[int, int]] = {}

    def is_at(self, folder: Path) -> bool:
        return self._is_local and Path(self._root).resolve() == folder.resolve()

    def names(self) -> list[str]:
        """The whole files."""
        with self._errors("read"):
            return list(self._places())

    def claim(self) -> None:
        """Check, before training, that nothing would be overwritten and that writing works."""
        if self.names():
            raise GymwireError(f"storage={redact(self.url)} is not empty. Continue it with resume=, or choose another.")
        with self._errors("write to"):
            self._files.makedirs(self._root, exist_ok=True)
            self._create(f".probe-{self._writer}", b"")
            self._remove([f".probe-{self._writer}"])

    def upload(self, folder: Path) -> None:
        """All that has changed arrives, or none of it. Raises `StorageTaken` if another run has uploaded."""
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        with self._errors("write to"):
            previous = self._refuse_if_taken()
            try:
                self._upload({name: file for name, file in files.items() if _is_visible(name)}, previous)
            except Exception:
                # The winner of a race clears away the loser's staged files, which can fail any of the loser's steps.
                self._refuse_if_taken()
                raise

    def download(self, folder: Path, wanted: Callable[[str], bool] = lambda _: True) -> None:
        with self._errors("read"):
            for _ in range(_READ_ATTEMPTS):
                places = self._places()
                if "run.json" not in places:
                    raise GymwireError(f"There is no run at {redact(self.url)}.")
                # Checkpoints first: if the run is still going, logs that are fetched later only have more in them.
                names = sorted(filter(wanted, places), key=lambda name: not name.startswith("checkpoints/"))
                if all(self._fetch([places[name], name], folder / name) for name in names):
                    return
        raise self._kept_changing()

    def _upload(self, files: dict[str, Path], previous: Commit) -> None:
        self._move_into_place(previous)
        # What our own failed uploads staged may be what fills the disk.
        self._remove(name for name in self._uploads() if self._writer in name)
        stored = set(self._listing())
        stamps = {name: (file.stat().st_size, file.stat().st_mtime_ns) for name, file in files.items()}

        number = previous.number + 1
        commit = Commit(number, f"{UPLOADS}/{number}-{self._writer}-{secrets.token_hex(4)}-")
        self._files.makedirs(self._path(UPLOADS), exist_ok=True)
        for name, file in files.items():
            if name not in stored or self._sent.get(name) != stamps[name]:
                self._files.put_file(str(file), self._path(commit.prefix + quote(name, safe="")))
        self._create(f"{UPLOADS}/{number}", commit.prefix.encode())
        # Old commits are removed, so a writer that is far behind can create its number a second time.
        self._refuse_if_taken()
        self._move_into_place(commit)
        self._sent = stamps

        self._refuse_if_taken()
        self._remove(filter(_is_obsolete, stored - files.keys()))
        self._remove(name for name in self._uploads() if _number_of(name) <= number and name != f"{UPLOADS}/{number}")

    def _refuse_if_taken(self) -> Commit:
        """The newest commit, if this writer may follow it."""
        newest = self._newest_commit()
        if newest not in (self._first_seen, _NO_COMMIT) and self._writer not in newest.prefix:
            raise StorageTaken(
                f"Another run has taken over storage={redact(self.url)}, so this one is no longer mirrored. "
                "Its own folder is whole. To mirror that, resume it with another storage=."
            )
        return newest

    def _newest_commit(self) -> Commit:
        for _ in range(_READ_ATTEMPTS):
            number = max((_number_of(name) for name in self._uploads() if "-" not in name), default=0)
            try:
                prefix = self._files.cat_file(self._path(f"{UPLOADS}/{number}")) if number else b""
            except FileNotFoundError:
                continue
            newest = Commit(number, prefix.decode())
            if self._first_seen is None:
                self._first_seen = newest
            return newest
        raise self._kept_changing()

    def _staged(self, commit: Commit) -> dict[str, str]:
        """Where each file of the commit is that has yet to be moved."""
        # A writer that died as it created the commit left it empty, and so committed nothing.
        places = self._uploads() if commit.prefix else []
        return {
            unquote(place.removeprefix(commit.prefix)): place for place in places if place.startswith(commit.prefix)
        }

    def _places(self) -> dict[str, str]:
        """Where each whole file is."""
        # Staged files are listed first, so that one that is moved meanwhile is in at least one of the listings.
        staged = self._staged(self._newest_commit())
        return {name: name for name in self._listing() if _is_visible(name)} | staged

    def _move_into_place(self, commit: Commit) -> None:
        """A move uses up its source, so a writer that wakes up late cannot put an old file over a newer one."""
        staged = self._staged(commit)
        # For readers that know nothing of commits, a checkpoint follows the logs that it counts on.
        for name in sorted(staged, key=lambda name: (name.startswith("checkpoints/"), name)):
            self._files.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
            try:
                self._files.mv(self._path(staged[name]), self._path(name))
            except FileNotFoundError:
                if name in self._staged(commit):
                    raise

    def _fetch(self, places: list[str], target: Path) -> bool:
        """From the first of the places that still has the file."""
        for place in places:
            with contextlib.suppress(FileNotFoundError):
                with replacing(target) as file:
                    self._files.get_file(self._path(place), file.name)
                return True
        return False

    def _create(self, name: str, data: bytes) -> None:
        """Fails if the file exists."""
        if self._is_local:
            # On a disk, fsspec's mode="create" looks first and writes afterwards.
            with open(self._path(name), "xb") as file:
                file.write(data)
        else:
            self._files.pipe_file(self._path(name), data, mode="create")

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self._files.rm_file(self._path(name))

    def _uploads(self) -> list[str]:
        """Commits and staged files, without what a file browser or NFS has put beside them."""
        return [name for name in self._listing(UPLOADS) if re.match(rf"{UPLOADS}/\d+(-|$)", name)]

    def _listing(self, under: str = "") -> list[str]:
        self._files.invalidate_cache()
        return [path.removeprefix(self._root).lstrip("/") for path in self._files.find(self._path(under))]

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _kept_changing(self) -> GymwireError:
        return GymwireError(f"{redact(self.url)} kept changing as it was read: a run is writing it. Try again.")

    @contextlib.contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        """Each storage library has exceptions of its own."""
        try:
            yield
        except GymwireError:
            raise
        except Exception as error:
            raise GymwireError(f"Cannot {verb} {redact(self.url)}: {type(error).__name__}: {error}") from None


def _is_visible(name: str) -> bool:
    return "/." not in f"/{name}"


def _is_obsolete(name: str) -> bool:
    """Whether a stored file goes once the run folder no longer has it."""
    is_transient = name.startswith(("checkpoints/", "events.out.", "summary.json")) or name.endswith(".partial")
    return is_transient and not name.endswith(DAMAGED)


def _number_of(name: str) -> int:
    """Of the upload that a commit or a staged file belongs to."""
    return int(name.removeprefix(f"{UPLOADS}/").partition("-")[0])
