"""Finding a stored run's own modules."""

import contextlib
import sys
from pathlib import Path

from ...envs.imports import NotFound
from ...envs.recipe import EnvRecipe


def enter_project(recipe: EnvRecipe | None, project: str, stack: contextlib.ExitStack) -> None:
    """Look for modules also where the run was started. If the env's own is only there, work from there."""
    try:
        if recipe:
            recipe.source()
    except NotFound:
        if not (recipe and Path(project).is_dir()):
            raise
        stack.enter_context(contextlib.chdir(project))
        recipe.source()
    if project not in sys.path and Path(project).is_dir():
        sys.path.append(project)
