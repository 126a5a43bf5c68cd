"""`gymwire evaluate`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from ...envs.errors import GymwireError
from ...envs.redaction import REDACTED, redact
from ...workers.worlds.scores import ScoreUnit
from ..cluster.connect import open_pool
from ..cluster.worlds import evaluation_borrows
from ..config.job_config import JobConfig, leaves
from ..config.overrides import parse, take
from ..config.preflight import check_env, check_workers, check_wrappers, users_code
from ..config.settings import Section, Settings, validate
from ..runs.folder import durable, replacing, write_json
from ..runs.locating import name_of, policy_file
from ..runs.logs.fault_log import FaultLog
from ..runs.project import enter_project
from ..runs.saved.card import layout_of, with_secrets
from ..runs.saved.compatibility import check_messages, check_spaces
from ..signals import StopSignals
from .display import say, show_punctuality, show_table

if TYPE_CHECKING:
    from ..scoring import Scorer

# Replicas overlap without Ray, and the cluster that trained the policy may be gone.
_HERE = ("workers.count=0", "ray.address=null", "storage=null", "~workers.resources", "~workers.labels")


class Options(Section):
    """The arguments of `evaluate` that are not settings of the run."""

    run: str = Field(description="the run folder or its URL")
    policy: str = "last"
    output: str | None = None
    video: bool = True


def main(words: list[str]) -> int:
    overrides = [parse(word) for word in words]
    options = validate(Options, take(overrides, *Options.model_fields))
    output = durable(options.output).absolute() if options.output else None
    if output and (output / "run.json").exists():
        raise GymwireError(
            f"output={options.output} is a run folder, whose summary.json is never overwritten. Choose another."
        )

    with contextlib.ExitStack() as stack:
        folder, file = policy_file(options.run, options.policy, stack)
        about = folder.about()
        config = JobConfig.from_stored(
            folder.config.read_text("utf-8"),
            [*map(parse, _HERE), *overrides],
            tuple(Options.model_fields),
            unused=("algo", "callbacks"),
        )
        for key in config.changed:
            if not key.startswith(("env.", "eval.", "workers.", "ray.", "storage")):
                advice = (
                    "Episodes start from eval.seed." if key == "seed" else "Use keys under env, eval, workers or ray."
                )
                raise GymwireError(f"{key} cannot be changed for an evaluation. {advice}")

        # It imports torch, which a mistake in the overrides need not wait for.
        from ..runs.saved import archives

        card = with_secrets(archives.read(file), {})
        agents = card.get("agents", 1)
        config = _for_evaluating(config, agents, any(each.key_or_group == "env.replicas" for each in overrides))
        settings = config.settings
        with users_code("env.id"):
            enter_project(settings.env, about["project"], stack)
        check_workers(settings, not settings.ray.address)

        from ...workers.policies.steps import is_masked
        from ..runs.saved.rebuilding import rebuild
        from ..scoring import Scorer

        lacking = {key for key, value in leaves(card["algo"], "algo") if REDACTED in str(value)}
        card = with_secrets(card, {key: value for key, value in leaves(settings.algo, "algo") if key in lacking})
        check_messages(card, settings.env)
        check_env(settings.env.for_evaluation(), not settings.ray.address)
        model, _, recent = rebuild(file, card)
        faults = FaultLog()
        pool, config = open_pool(
            config, layout_of(card), faults, StopSignals(), stack, is_masked(model.policy), evaluates=True
        )
        check_spaces(card, pool)
        pool.agents = agents
        check_wrappers(pool.learning_wrapper(), is_stored=True)
        unit, borrows = ScoreUnit(env_pays=about.get("env_pays", False)), evaluation_borrows(pool, settings, False)
        scorer = Scorer(pool, settings, unit, recent, borrows)
        result = scorer.score(model, is_last=True)

        row = (redact(options.run), name_of(file), f"{card['steps']:,}", result, f"{result.length or 0:,.1f}")
        show_table(("run", "policy", "steps", "mean reward", "mean length"), [row])
        for caveat in result.caveats():
            say(caveat)
        show_punctuality(faults.punctuality.figures())
        if output:
            write_json(output / "summary.json", {"steps": card["steps"], **result.summary(), "faults": faults.by_kind})
            say(f"Summary: {output / 'summary.json'}")
        if options.video and not settings.env.typed_class():
            place = output or (Path() if "://" in options.run else folder.path)
            _film(scorer, model, place / f"video-{card['steps']}.mp4")
        return 0 if result.mean is not None else 1


def _for_evaluating(config: JobConfig, agents: int, names_replicas: bool) -> JobConfig:
    """The outside may be another one now, so the run's number of replicas is only a default."""
    settings = config.settings
    episodes = settings.eval.episodes or Settings.model_fields["eval"].default.episodes
    replicas = max(min(settings.env.replicas, -(-episodes // agents)), settings.workers.count or 0)
    changed = config.with_values({"eval.episodes": episodes, "env.replicas": replicas})
    changed.names_replicas = names_replicas
    return changed


def _film(scorer: Scorer, model: Any, path: Path) -> None:
    try:
        if film := scorer.film(model):
            with replacing(path) as file:
                file.write(film)
            say(f"Video: {path}")
    except (GymwireError, OSError) as error:
        say(f"No video: {str(error).splitlines()[0]}", error=True)
