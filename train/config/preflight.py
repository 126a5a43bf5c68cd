"""All that can be known to be wrong with a job before Ray starts or anything connects."""

import contextlib
import logging
import os
import shutil
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gymnasium

from ...envs.adapters.fitting import Layout, fit
from ...envs.children import split_command
from ...envs.crowds.crowd import is_crowd
from ...envs.errors import GymwireError
from ...envs.imports import NotFound, instantiate
from ...envs.spaces.schema import schema_of
from ...workers.hosts.session import inside_ray_job
from ...workers.tracebacks import describe_bug
from .settings import EnvSettings, Settings

if TYPE_CHECKING:
    from .algorithm import Algorithm

log = logging.getLogger(__name__)


def preflight(settings: Settings, here: bool = True) -> Algorithm:
    """The cheap checks come first, before torch is imported. `here` is False for a job that will be submitted."""
    on_this_machine = here and not (settings.ray.address or inside_ray_job())
    check_workers(settings, on_this_machine)
    check_pace(settings)
    found = check_env(settings.env, on_this_machine, settings.layout())

    from ..learners.lock_step_learner import refuse_lock_step, why_lock_step
    from .algorithm import Algorithm
    from .spaces_only import SpacesOnlyEnv

    algorithm = Algorithm(settings.algo)
    algorithm.check_legal_actions(settings.env.name_if_masked())
    if found:
        model = algorithm.check_fit(SpacesOnlyEnv(found.observation_space, found.action_space))
        refuse_lock_step(why_lock_step(model), settings, is_crowd(found))
    if here:
        check_device(settings.device)
    return algorithm


def check_workers(settings: Settings, on_this_machine: bool) -> None:
    workers, replicas = settings.workers, settings.env.replicas
    count, cores = workers.count_for(replicas), os.cpu_count() or 1
    if count > replicas:
        raise GymwireError(
            f"workers.count={count} is more than env.replicas={replicas}. Use workers.count={replicas} or fewer."
        )
    if on_this_machine and count:
        if count * workers.cpus > cores:
            raise GymwireError(
                f"workers.count={count} with workers.cpus={workers.cpus:g} needs {count * workers.cpus:g} CPUs, and "
                f"this machine has {cores}. Use workers.count={int(cores / workers.cpus)}, or lower workers.cpus."
            )
        if workers.resources or workers.labels:
            raise GymwireError(
                "workers.resources and workers.labels choose among a cluster's nodes. "
                "Set ray.address, or submit the job."
            )


def check_pace(settings: Settings) -> None:
    if settings.env.period_s and settings.pace == "even":
        raise GymwireError("With pace=even the replicas wait for updates, and a real-time world cannot. Use pace=free.")


def check_env(env: EnvSettings, on_this_machine: bool = True, layout: Layout = "stock") -> gymnasium.Env | None:
    """A closed env with the spaces that the policy will have, unless only a connection can tell them."""
    with users_code("env.id"):
        typed = env.typed_class()
        problems = schema_of(typed).problems if typed and not env.lacks_messages() else []
    env.check_connection()
    if problems:
        raise GymwireError("\n".join(problems))
    if env.launch and not shutil.which(program := split_command(env.launch)[0]) and on_this_machine:
        raise GymwireError(f"env.launch cannot start {program!r}: there is no such program, or it is not executable.")
    if env.is_threaded() or not (typed or on_this_machine):
        return None
    with users_code("The env"), warnings.catch_warnings(action="ignore"):
        if env.lacks_messages():
            env.typed_env(port=1 if env.launch else None)
            return None
        built = env.build(port=1 if env.launch else None)
        with contextlib.closing(built):
            return fit(built, layout)


def check_wrappers(learning_wrapper: str | None, is_stored: bool = False) -> None:
    """A run that is stored with such a wrapper must still open."""
    if not learning_wrapper:
        return
    problem = f"The wrapper {learning_wrapper} learns from the observations that it sees."
    if not is_stored:
        raise GymwireError(
            f"{problem} What it learns would differ between replicas and be missing from the saved policy. "
            "Take it out, and set normalize=true."
        )
    log.warning(
        f"{problem} What it had learned was not stored, so the policy sees other inputs than it was trained on, and "
        "its score is not to be trusted. Train again without the wrapper and with normalize=true."
    )


def check_device(device: str) -> None:
    import torch

    wanted = torch.device(device) if device != "auto" else torch.device("cpu")
    if wanted.type != "cpu" and (wanted.index or 0) >= getattr(torch, wanted.type).device_count():
        raise GymwireError(f"device={device} is not available to torch {torch.__version__} here. Use device=cpu.")


def build_callbacks(settings: Settings) -> list[Any]:
    from stable_baselines3.common.callbacks import BaseCallback

    with users_code("callbacks"):
        callbacks = instantiate(settings.callbacks)
    for callback in callbacks:
        if not isinstance(callback, BaseCallback):
            raise GymwireError(f"callbacks holds {callback!r}. Write each SB3 callback as {{_target_: module.Class}}.")
    return callbacks


@contextlib.contextmanager
def users_code(what: str) -> Iterator[None]:
    """Say which setting led to a failure, and keep the part of the traceback that is the user's."""
    try:
        yield
    except NotFound as error:
        raise NotFound(f"{what}: {error}") from None
    except GymwireError:
        raise
    except Exception as error:
        raise GymwireError(f"{what} failed to load with {describe_bug(error)}") from None
