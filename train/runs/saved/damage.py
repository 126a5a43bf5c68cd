"""Telling sound checkpoints from damaged ones. It reads every byte, so only a resume does it."""

import hashlib
import json
import shutil
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..folder import DAMAGED, RunFolder
from .archives import CARD, STATE


class Damaged(NamedTuple):
    """A checkpoint that cannot be resumed from, and why."""

    file: Path
    reason: str

    def set_aside(self, folder: RunFolder) -> Path:
        """Keep it in the folder, under a name that no checkpoint has and no other damaged file."""
        with self.file.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
        kept = folder.checkpoint(int(self.file.stem)).with_suffix(f".{digest}{DAMAGED}")
        shutil.move(self.file, kept)
        return kept


def sort_out(checkpoints: list[Path]) -> tuple[list[Path], list[Damaged]]:
    """The sound and the damaged ones among a run's checkpoints. All three lists have the oldest first."""
    sound: list[Path] = []
    damaged: list[Damaged] = []
    for checkpoint in checkpoints:
        if damage := find_damage(checkpoint, sound[-1] if sound else None):
            damaged.append(damage)
        else:
            sound.append(checkpoint)
    return sound, damaged


def find_damage(checkpoint: Path, sibling: Path | None) -> Damaged | None:
    """`sibling` is a sound checkpoint of the same run. It shows which members the run's algorithm writes."""
    # A file that cannot be opened, as for want of permission, may well be sound, so that error passes.
    with checkpoint.open("rb") as file:
        try:
            reason = _reason(file, sibling)
        except Exception as error:
            # What zipfile raises depends on which bytes are wrong.
            reason = f"{type(error).__name__}: {error}"
    return Damaged(checkpoint, reason) if reason else None


def _reason(file: IO[bytes], sibling: Path | None) -> str | None:
    with zipfile.ZipFile(file) as archive:
        if member := archive.testzip():
            return f"{member} fails its checksum"
        members, needed = set(archive.namelist()), {CARD, STATE, "policy.pth"}
        if sibling and CARD in members:
            with zipfile.ZipFile(sibling) as other:
                if _format_of(other) == _format_of(archive):
                    needed.update(other.namelist())
    return f"it lacks {', '.join(sorted(needed - members))}" if needed - members else None


def _format_of(archive: zipfile.ZipFile) -> Any:
    return json.loads(archive.read(CARD)).get("format")
