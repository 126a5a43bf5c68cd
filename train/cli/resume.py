"""`gymwire train resume=...`: all that comes before the training."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf

from ...envs.errors import GymwireError
from ...envs.redaction import redact
from ..config.algorithm import Algorithm
from ..config.job_config import JobConfig, leaves
from ..config.overrides import parse, take
from ..config.preflight import build_callbacks, preflight, users_code
from ..runs.folder import RunFolder, durable, new_path, refuse_existing
from ..runs.project import enter_project
from ..runs.saved import archives
from ..runs.saved.compatibility import check_messages
from ..runs.saved.damage import Damaged, sort_out
from ..runs.storage.mirror import Mirror, is_url
from ..runs.storage.succession import check_succession
from .display import say

# A checkpoint's contents would not mean the same under other values of these.
FIXED_FOR_A_RUN = ("algo", "seed", "normalize", "env.id", "env.replicas", "env.wrappers", "env.max_episode_steps")


class ResumedRun(NamedTuple):
    """A run that has passed every check, and the checkpoint to continue it from."""

    config: JobConfig
    algorithm: Algorithm
    callbacks: list[Any]
    folder: RunFolder
    mirror: Mirror | None
    checkpoint: Path


@contextlib.contextmanager
def resuming(source: str, overrides: list[Override]) -> Iterator[ResumedRun]:
    """Holds the run's folder locked. A refusal changes nothing, in the folder or in storage."""
    output = take(overrides, "output").get("output")
    with contextlib.ExitStack() as stack:
        if is_url(source):
            folder = stack.enter_context(_fetched(source, output))
            overrides = [parse(f"storage={source}"), *overrides]
        else:
            folder = stack.enter_context(_opened(source, output))
        project, stored = folder.about()["project"], folder.config.read_text("utf-8")
        config = JobConfig.from_stored(stored, overrides)
        settings = config.settings
        for key in config.changed:
            if any(f"{key}.".startswith(f"{fixed}.") for fixed in FIXED_FOR_A_RUN):
                raise GymwireError(f"{key} cannot be changed on resume: the checkpoint depends on it. Start a new run.")

        sound, damaged = sort_out(folder.checkpoint_files())
        _report(damaged, redact(source))
        mirror = Mirror(settings.storage) if settings.storage else None
        if not sound:
            advice = f" Its storage may have one: resume={mirror.source}" if mirror and mirror.url != source else ""
            raise GymwireError(f"{redact(source)} has no complete checkpoint to resume from.{advice}")
        checkpoint = sound[-1]
        steps = int(checkpoint.stem)
        if "steps" in config.changed and settings.steps < steps:
            raise GymwireError(f"steps={settings.steps} is less than the {steps:,} that the run has done.")

        with tempfile.TemporaryDirectory() as scratch:
            if mirror:
                was_its_storage = mirror.url == source or _keeps_its_storage(config, stored)
                in_storage = check_succession(folder, checkpoint, mirror, was_its_storage, Path(scratch))
                # Those of the source itself were fetched with the rest, and are known.
                if mirror.url != source:
                    _report(in_storage, redact(mirror.url))
                    damaged += in_storage
            with users_code("env.id"):
                enter_project(settings.env, project, stack)
            check_messages(archives.read(checkpoint), settings.env)
            run = ResumedRun(config, preflight(settings), build_callbacks(settings), folder, mirror, checkpoint)
            for each in damaged:
                say(f"The damaged file is kept as {each.set_aside(folder)}", error=True)

        say(f"Resuming {redact(source)} from {steps:,} steps")
        if steps >= settings.steps:
            say(f"That completes steps={settings.steps}, so it is only scored again. Raise steps to train on.")
        yield run


@contextlib.contextmanager
def _opened(source: str, output: Any) -> Iterator[RunFolder]:
    folder = RunFolder(durable(source))
    folder.about()
    if output and durable(str(output)).resolve() != folder.path.resolve():
        raise GymwireError("output cannot be changed on resume: the run continues in its own folder. Copy that first.")
    with folder.locked():
        yield folder


@contextlib.contextmanager
def _fetched(url: str, output: Any) -> Iterator[RunFolder]:
    """Until it has a checkpoint of its own the folder is only a copy, which a failure removes for the next attempt."""
    folder = RunFolder(durable(str(output)) if output else new_path("resumed"))
    refuse_existing(folder.shown)
    with folder.locked():
        refuse_existing(folder.shown)
        fetched: set[tuple[str, int]] | None = None
        try:
            with folder.receiving() as incoming:
                Mirror(url).download(incoming)
            fetched = _checkpoint_versions(folder)
            yield folder
        except BaseException:
            if fetched is None or _checkpoint_versions(folder) <= fetched:
                folder.clear()
            raise


def _checkpoint_versions(folder: RunFolder) -> set[tuple[str, int]]:
    return {(file.name, file.stat().st_mtime_ns) for file in folder.checkpoint_files()}


def _keeps_its_storage(config: JobConfig, stored: str) -> bool:
    """A URL whose redacted secret is given again is the same URL."""
    before = dict(leaves(OmegaConf.to_container(OmegaConf.create(stored)))).get("storage")
    return "storage" not in config.changed or before == redact(config.settings.storage)


def _report(damaged: list[Damaged], place: str) -> None:
    for file, reason in damaged:
        say(f"The checkpoint at {int(file.stem):,} steps in {place} is damaged, and is not used: {reason}", error=True)
