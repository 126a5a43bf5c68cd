"""Finding a saved policy, in a folder or at a URL."""

import contextlib
import tempfile
from pathlib import Path

from ...envs.errors import GymwireError, suggest
from .folder import MODEL, RunFolder, durable
from .storage.mirror import Mirror, is_url

_FOLDERS = {"last": "policy", "best": "best"}


def name_of(file: Path) -> str:
    """What `policy=` calls a file of a run."""
    return {folder: name for name, folder in _FOLDERS.items()}.get(file.parent.name) or file.stem.lstrip("0") or "0"


def policy_file(run: str, which: str, stack: contextlib.ExitStack) -> tuple[RunFolder, Path]:
    """`which` is last, best, or a checkpoint's step count or path. `run` may also lead straight to a policy.

    Of a run at a URL only what is needed is fetched, and it lasts as long as the stack.
    """
    if not is_url(run):
        path = durable(run).absolute()
        direct = path / MODEL if path.is_dir() else path
        if direct.is_file():
            if which != "last":
                raise GymwireError(f"{run} is a single policy. To choose policy={which}, name the run folder.")
            return RunFolder(direct.parents[1]), direct
        if "/" in which:
            folder = RunFolder(durable(run))
            for file in (Path(which).absolute(), folder.path / which):
                if (file := file / MODEL if file.is_dir() else file).is_file():
                    return folder, file
    stem = which.removeprefix("checkpoints/").removesuffix(".zip")
    name = f"{_FOLDERS[which]}/{MODEL}" if which in _FOLDERS else f"checkpoints/{stem.zfill(12)}.zip"
    if is_url(run):
        mirror, folder = Mirror(run), RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        mirror.download(folder.path, {"run.json", "config.yaml", name}.__contains__)
        names = mirror.names()
    else:
        folder = RunFolder(durable(run))
        folder.about()
        names = [file.relative_to(folder.path).as_posix() for file in folder.path.glob("*/[!.]*.zip")]
    if name not in names:
        choices = [name_of(Path(each)) for each in sorted(names) if each.endswith(".zip")]
        raise GymwireError(f"The run has no policy={which}. {suggest(which, choices)}")
    return folder, folder.path / name
