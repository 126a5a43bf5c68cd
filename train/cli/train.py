"""`gymwire train`: a new run, a resumed one, or a sweep."""

import contextlib
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from ...envs.errors import GymwireError
from ...envs.redaction import redact
from ..cluster.connect import join_ray, open_pool
from ..config.job_config import JobConfig
from ..config.overrides import expand_sweeps, take
from ..config.preflight import build_callbacks, check_wrappers, preflight
from ..runs.folder import RunFolder, durable, new_path, refuse_existing
from ..runs.logs.fault_log import FaultLog
from ..runs.storage.mirror import Mirror, is_url
from ..signals import StopSignals
from .arguments import Arguments, read_arguments
from .display import command_line, report_failure, say, show_summary, show_table


def main(words: list[str]) -> int:
    arguments = read_arguments(words)
    resume = take(arguments.overrides, "resume").get("resume")
    if resume is not None:
        if arguments.multirun or arguments.show_config:
            raise GymwireError("resume continues one run, and does not go with --multirun or --cfg.")
        resume_run(str(resume), arguments.overrides)
    elif arguments.show_config:
        say("---\n".join(config.stored() for config in arguments.configs()))
    elif arguments.multirun:
        return sweep(arguments)
    else:
        start_run(*arguments.configs())
    return 0


def start_run(config: JobConfig) -> dict[str, Any]:
    settings = config.settings
    path = durable(settings.output) if settings.output else None
    if settings.output and is_url(settings.output):
        raise GymwireError("output must be a local folder. Give the URL as storage=, and the folder is mirrored there.")
    if path:
        refuse_existing(path)
    algorithm, callbacks = preflight(settings), build_callbacks(settings)
    mirror = Mirror(settings.storage) if settings.storage else None
    if mirror:
        mirror.claim()
    folder = RunFolder(path or new_path(f"{settings.env.id.rpartition(':')[2]}_{algorithm.name}"))
    with folder.locked():
        refuse_existing(folder.shown)
        return _train(config, algorithm, callbacks, folder, mirror, None)


def resume_run(source: str, overrides: list[Override]) -> dict[str, Any]:
    from .resume import resuming

    with resuming(source, overrides) as run:
        return _train(run.config, run.algorithm, run.callbacks, run.folder, run.mirror, run.checkpoint)


def sweep(arguments: Arguments) -> int:
    """Every run is validated before the first starts, and one that fails does not stop the others."""
    configs = arguments.configs()
    for config in configs:
        preflight(config.settings)
    swept = {override.key_or_group for override in arguments.overrides if override.is_sweep_override()}
    labels = [
        " ".join(str(each.input_line) for each in job if each.key_or_group in swept)
        for job in expand_sweeps(arguments.overrides)
    ]
    outputs = [config.settings.output for config in configs]
    if all(outputs) and len(set(outputs)) == len(configs):
        paths = [durable(str(output)) for output in outputs]
    else:
        root = durable(outputs[0]) if outputs[0] else new_path("sweep")
        refuse_existing(root)
        paths = [root / str(number) for number in range(len(configs))]

    rows, failures = [], 0
    with contextlib.ExitStack() as stack:
        for number, (config, label, path) in enumerate(zip(configs, labels, paths, strict=True)):
            say(f"\nRun {number + 1} of {len(configs)}: {label}")
            storage = config.settings.storage and f"{config.settings.storage.rstrip('/')}/{number}"
            try:
                join_ray(config.settings, stack)
                summary = start_run(config.with_values({"output": str(path), "storage": storage}))
            except Exception as error:
                report_failure(error)
                failures += 1
                rows.append((label, "failed", "", path))
            else:
                reward = summary["eval_mean_reward"]
                rows.append(
                    (label, "-" if reward is None else f"{reward:,.2f}", f"{summary['steps_per_second']:,.0f}", path)
                )
    show_table(("overrides", "score", "steps/s", "run folder"), rows)
    return 1 if failures else 0


def _train(
    config: JobConfig,
    algorithm: Any,
    callbacks: list[Any],
    folder: RunFolder,
    mirror: Mirror | None,
    resumed: Path | None,
) -> dict[str, Any]:
    from ..job import Job
    from ..runs.recorder import RunRecorder
    from ..runs.saved import archives
    from ..runs.saved.card import layout_of
    from .progress import ProgressReport

    card = archives.read(resumed) if resumed else None
    with contextlib.ExitStack() as stack:
        faults, signals, asked = FaultLog(folder.path), StopSignals(), config
        if not config.settings.ray.address:
            say("Starting the workers")
        layout = layout_of(card) if card else config.settings.layout()
        # A resumed run must not play the first one's episodes again.
        pool, config = open_pool(
            config, layout, faults, signals, stack, algorithm.honours_masks, (card["steps"] if card else 0,)
        )
        if config is not asked:
            algorithm, callbacks = preflight(config.settings), build_callbacks(config.settings)
        check_wrappers(pool.learning_wrapper(), is_stored=bool(card))
        recorder = RunRecorder(config.settings, config.for_storing(), folder, mirror, resumed)
        # Before the logs close, so that the faults which the workers still have to tell reach them.
        stack.callback(recorder.close)
        stack.callback(pool.close)
        job = Job(config.settings, algorithm, callbacks, pool, recorder, faults, signals)
        summary, score = job.run(lambda learner: [ProgressReport(job, learner)])
        show_summary(summary)
        if score:
            say("\n".join([f"Score: {score}", *score.caveats()]))
        say(f"Run folder: {folder.shown}")
        recorder.upload()
    say(f"Next: {command_line('evaluate', f'run={redact(mirror.url) if mirror else folder.shown}')}")
    return summary
