"""Arrays and object states as members of a zip file."""

import json
import zipfile
from collections.abc import Sequence

import numpy as np

from ....workers.policies.network_state import ObjectState


def write_arrays(archive: zipfile.ZipFile, name: str, arrays: Sequence[np.ndarray]) -> None:
    """One `.npy` after another in a single member."""
    with archive.open(name, "w", force_zip64=True) as member:
        for array in arrays:
            np.save(member, array, allow_pickle=False)


def read_arrays(archive: zipfile.ZipFile, name: str, count: int) -> list[np.ndarray]:
    with archive.open(name) as member:
        return [np.lib.format.read_array(member, allow_pickle=False) for _ in range(count)]


def write_state(archive: zipfile.ZipFile, stem: str, state: ObjectState) -> None:
    archive.writestr(f"{stem}.json", json.dumps({"tree": state.tree, "arrays": list(state.arrays)}))
    write_arrays(archive, f"{stem}.npy", list(state.in_numpy().arrays.values()))


def read_state(archive: zipfile.ZipFile, stem: str) -> ObjectState | None:
    """None if the archive has no such state, as those of format 1 do not."""
    if f"{stem}.json" not in archive.namelist():
        return None
    about = json.loads(archive.read(f"{stem}.json"))
    arrays = read_arrays(archive, f"{stem}.npy", len(about["arrays"]))
    return ObjectState(about["tree"], dict(zip(about["arrays"], arrays, strict=True)))
