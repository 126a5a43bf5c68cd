"""A copy of the run folder at a URL, through fsspec."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

import fsspec

from ...envs.errors import GymwireError
from ...envs.redaction import redact
from .folder import durable, replacing


def is_url(place: str) -> bool:
    return "://" in place


class Mirror:
    def __init__(self, url: str) -> None:
        self.url = url
        with self._errors("open"):
            self._files, self._root = fsspec.url_to_fs(
                url if is_url(url) else str(durable(url)), use_listings_cache=False
            )
        self._root = self._root.rstrip("/")
        self._sent: dict[str, tuple[int, int]] = {}

    def names(self) -> list[str]:
        with self._errors("read"):
            found = [path.removeprefix(self._root).lstrip("/") for path in self._files.find(self._root)]
        return [name for name in found if name and not any(part.startswith(".") for part in PurePosixPath(name).parts)]

    def claim(self) -> None:
        """Check, before training, that nothing would be overwritten and that writing works."""
        if self.names():
            raise GymwireError(f"storage={redact(self.url)} is not empty. Continue it with resume=, or choose another.")
        with self._errors("write to"):
            self._files.makedirs(self._root, exist_ok=True)
            self._files.pipe_file(f"{self._root}/.probe", b"")
            self._files.rm_file(f"{self._root}/.probe")

    def upload(self, folder: Path) -> None:
        """Each file appears whole or not at all. A checkpoint follows the logs it counts on, and only then do old ones go."""
        local = {file.relative_to(folder).as_posix(): file for file in folder.rglob("[!.]*") if file.is_file()}
        with self._errors("write to"):
            for name in sorted(local, key=lambda name: (name.startswith("checkpoints/"), name)):
                status = local[name].stat()
                if self._sent.get(name) != (status.st_size, status.st_mtime_ns):
                    parent, _, file_name = f"{self._root}/{name}".rpartition("/")
                    self._files.makedirs(parent, exist_ok=True)
                    self._files.put_file(str(local[name]), f"{parent}/.{file_name}.partial")
                    self._files.mv(f"{parent}/.{file_name}.partial", f"{parent}/{file_name}")
                    self._sent[name] = (status.st_size, status.st_mtime_ns)
            for name in set(self.names()) - local.keys():
                if name.startswith(("checkpoints/", "events.out.")):
                    self._files.rm_file(f"{self._root}/{name}")

    def download(self, folder: Path, wanted: Callable[[str], bool] = lambda _: True) -> None:
        names = self.names()
        if "run.json" not in names:
            raise GymwireError(f"There is no run at {redact(self.url)}.")
        with self._errors("read"):
            # Checkpoints first: if the run is still going, logs that are fetched later only have more in them.
            for name in sorted(filter(wanted, names), key=lambda name: not name.startswith("checkpoints/")):
                with self._files.open(f"{self._root}/{name}") as source, replacing(folder / name) as target:
                    shutil.copyfileobj(source, target, 2**24)

    @contextlib.contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        """Each storage library has exceptions of its own."""
        try:
            yield
        except Exception as error:
            raise GymwireError(f"Cannot {verb} {redact(self.url)}: {type(error).__name__}: {error}") from None
