"""Whether a run folder may take the place of what its storage holds: only if it continues that."""

from pathlib import Path

from ....envs.errors import GymwireError
from ....envs.redaction import redact
from ..folder import RunFolder, checkpoint_steps, read_about
from ..history import History
from ..saved.damage import Damaged, find_damage
from .mirror import Mirror


def check_succession(
    folder: RunFolder, checkpoint: Path, mirror: Mirror, was_its_storage: bool, scratch: Path
) -> list[Damaged]:
    """Refuse unless `checkpoint` is, or descends from, the newest sound one in storage. Changes neither place.

    Returns the stored checkpoints that would have been in the way but are damaged, fetched to `scratch`.
    `was_its_storage` vouches for a stored run that has no history to compare.
    """
    storage = f"storage={redact(mirror.url)}"
    if mirror.is_at(folder.path):
        raise GymwireError(f"{folder.shown} is the run's storage. Continue it with resume={mirror.source}")
    try:
        names = mirror.names()
    except GymwireError as error:
        raise GymwireError(f"{error}\nIt may hold a newer checkpoint. To go on without it, add storage=null.") from None
    if not names:
        if not was_its_storage:
            mirror.claim()
        return []

    steps, ours = int(checkpoint.stem), History.of(folder.about())
    elsewhere = "train on apart from it, with another storage= or with storage=null"
    if "run.json" not in names:
        # Before uploads had commits, a first one that was killed could leave only the logs.
        if was_its_storage and ours.stretch_at(0) is None and not any(map(checkpoint_steps, names)):
            return []
        raise GymwireError(f"{storage} is not empty, and has no run.json. Nothing was changed. Please {elsewhere}.")
    mirror.download(scratch, "run.json".__eq__)
    theirs = History.of(read_about(scratch / "run.json", storage))

    def agree_at(count: int) -> bool:
        stretch = theirs.stretch_at(count)
        return stretch == ours.stretch_at(count) and (stretch is not None or was_its_storage)

    # Another run's algorithm may write other members, whose absence is no damage.
    sibling = checkpoint if ours.stretch_at(0) and agree_at(0) else None
    damaged: list[Damaged] = []
    stored = {count: name for name in names if (count := checkpoint_steps(name)) is not None}
    stored_steps = 0
    for count, name in sorted(stored.items(), reverse=True):
        if count <= steps and agree_at(count):
            return damaged
        mirror.download(scratch, name.__eq__)
        # One that a live run has removed meanwhile was replaced by a newer one.
        damage = find_damage(scratch / name, sibling) if (scratch / name).exists() else None
        if not damage:
            stored_steps = count
            break
        damaged.append(damage)
    else:
        if agree_at(0):
            return damaged

    if theirs.stretch_at(0) != ours.stretch_at(0):
        problem = f"{storage} holds another run"
    elif theirs.stretch_at(shared := min(steps, stored_steps)) != ours.stretch_at(shared):
        problem = f"{storage} and {folder.shown} were trained apart, and neither continues the other"
    elif stored_steps > steps:
        problem = f"{storage} is newer than {folder.shown}"
    else:
        problem = f"{storage} is not empty, and nothing shows that {folder.shown} continues it"
    raise GymwireError(
        f"{problem}: storage has {stored_steps:,} steps, and the folder {steps:,}. Nothing was changed. "
        f"Continue the stored run with resume={mirror.source} once nothing else is writing it, or {elsewhere}."
    )
