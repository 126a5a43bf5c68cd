"""The YAML files that a config group offers."""

from pathlib import Path


def options(group: str) -> list[str]:
    """The files of a config group, the user's and ours. Empty if there is no such group."""
    folders = (Path("conf", group), Path(__file__).parents[2] / "conf" / group)
    return sorted({file.relative_to(folder).as_posix()[:-5] for folder in folders for file in folder.rglob("*.yaml")})
