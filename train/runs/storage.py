"""A copy of the run folder at a URL, through fsspec."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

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
            self._files, self._root = fsspec.url_to_fs(url if is_url(url) else str(durable(url)))
        self._root = self._root.rstrip("/")
        self._sent: dict[str, tuple[int, int]] = {}

    def names(self) -> list[str]:
        """The whole files."""
        return [name for name in self._listing() if "/." not in f"/{name}"]

    def claim(self) -> None:
        """Check, before training, that nothing would be overwritten and that writing works."""
        if self.names():
            raise GymwireError(f"storage={redact(self.url)} is not empty. Continue it with resume=, or choose another.")
        with self._errors("write to"):
            self._files.makedirs(self._root, exist_ok=True)
            self._files.pipe_file(f"{self._root}/.probe", b"")
            self._files.rm_file(f"{self._root}/.probe")

    def upload(self, folder: Path) -> None:
        """Each file appears whole or not at all. A checkpoint follows the logs it counts on, and old ones go last."""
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
        for name in set(self._listing()) - local.keys():
            if name.startswith(("checkpoints/", "events.out.", "summary.json")) or name.endswith(".partial"):
                with self._errors("write to"):
                    self._files.rm_file(f"{self._root}/{name}")

    def download(self, folder: Path, wanted: Callable[[str], bool] = lambda _: True) -> None:
        names = self.names()
        if "run.json" not in names:
            raise GymwireError(f"There is no run at {redact(self.url)}.")
        with self._errors("read"):
            # Checkpoints first: if the run is still going, logs that are fetched later only have more in them.
            for name in sorted(filter(wanted, names), key=lambda name: not name.startswith("checkpoints/")):
                with replacing(folder / name) as target:
                    self._files.get_file(f"{self._root}/{name}", target.name)

    def _listing(self) -> list[str]:
        with self._errors("read"):
            self._files.invalidate_cache()
            return [path.removeprefix(self._root).lstrip("/") for path in self._files.find(self._root)]

    @contextlib.contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        """Each storage library has exceptions of its own."""
        try:
            yield
        except Exception as error:
            raise GymwireError(f"Cannot {verb} {redact(self.url)}: {type(error).__name__}: {error}") from None
