"""Being connected to Ray: to a cluster that the user named, or else to a private one of our own."""

import atexit
import contextlib
import functools
import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from ...envs.errors import GymwireError
from ..internals import ray_internals
from . import ray_checks

_stack = contextlib.ExitStack()
_users = 0
START_TRIES = 3

_is_private = False
atexit.register(_stack.close)


class LearnerEnvironment(NamedTuple):
    """What a worker on the learner's own machine needs in order to see the same files and modules."""

    folder: str
    path: list[str]
    environment: dict[str, str]


def origin() -> LearnerEnvironment | None:
    if not _is_private:
        return None
    # Ray sets these for each worker, and the learner's values would not do.
    theirs = ("RAY_", "OMP_", "CUDA_VISIBLE_DEVICES")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    return LearnerEnvironment(os.getcwd(), [entry or os.getcwd() for entry in sys.path], environment)


def is_private() -> bool:
    return _is_private


def node_address() -> str:
    """Where the other nodes of the cluster reach this machine."""
    import ray

    return ray.util.get_node_ip_address()


def short_temp_root() -> str:
    """A socket's path may not pass 107 bytes, which a long TMPDIR would break."""
    return tempfile.gettempdir() if len(tempfile.gettempdir()) < 16 else "/tmp"


def inside_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextlib.contextmanager
def ray_session(address: str | None = None, working_dir: Path | None = None) -> Iterator[None]:
    """Nested uses share one connection. One that the program made itself is used and left open."""
    global _users
    _users += 1
    try:
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            address = address or ("auto" if inside_ray_job() else None)
            _stack.enter_context(_attached(address, working_dir) if address else _private())
        yield
    finally:
        _users -= 1
        if not _users:
            _stack.close()


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _attached(address: str, working_dir: Path | None) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    if port.isdigit() and "://" not in host:
        # Ray itself would retry for many minutes.
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except OSError as error:
            raise GymwireError(f"No Ray cluster answers at ray.address={address}: {error}.") from None
        # Ray itself would wait a minute for one, and then not say what is missing.
        if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
            raise GymwireError(
                f"ray.address={address} needs this machine to be one of the cluster's nodes. Join it with "
                f"`ray start --address={address}`, or use `gymwire submit address=http://{host}:8265`."
            )
    with _environment(RAY_ENABLE_UV_RUN_RUNTIME_ENV="0"):
        import ray

        try:
            runtime_env = {"working_dir": str(working_dir)} if working_dir else None
            ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise GymwireError(f"Cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@functools.cache
def _token() -> str:
    return secrets.token_hex(32)


@contextlib.contextmanager
def _private() -> Iterator[None]:
    """A cluster on loopback, behind a random token, that contacts nothing and leaves nothing behind.

    The settings that close it off are not all public, so it is used only once it is seen to be closed.
    """
    global _is_private
    settings = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _token(),
        # Despite its name, this is what makes Ray listen on loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
        # Events and metrics for a dashboard that is not running. Gathering them stalls the learner's threads.
        "RAY_enable_metrics_collection": "0",
        "REPORTER_UPDATE_INTERVAL_MS": "86400000",
        "RAY_task_events_report_interval_ms": "0",
        # Ray would lower the priority of workers and their simulators, and any busy program would then starve them.
        "RAY_worker_niceness": "0",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    with (
        _environment(**settings),
        tempfile.TemporaryDirectory(prefix="gymwire-", dir=short_temp_root(), ignore_cleanup_errors=True) as home,
        ray_internals.loopback_and_fresh_token(),
    ):
        import ray

        # Ray asks cloud metadata hosts where it runs, with no switch to stop it, unless it finds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            before = ray_checks.snapshot()
            with _environment(HOME=home):
                _start_in(home)
            gcs_address = ray.get_runtime_context().gcs_address
            ray_checks.require_loopback(before, gcs_address)
            ray_checks.require_token(gcs_address, _token())
            _is_private = True
            yield
        finally:
            _is_private = False
            _shut_down(home)


def _start_in(home: str) -> None:
    """On a busy machine, one of Ray's processes sometimes gives up waiting for another."""
    for attempt in range(START_TRIES):
        try:
            # Ray opens its own folder to all users, so that goes inside our closed one.
            ray_internals.start_local(f"{home}/ray{attempt or ''}")
            return
        except Exception as error:
            # Ray has no class for it.
            if "timed out during startup" not in str(error):
                raise
            _shut_down(home)
    raise GymwireError(
        f"Ray did not start in {START_TRIES} tries. The machine may be too busy; workers.count=0 needs no Ray."
    )


def _shut_down(home: str) -> None:
    import ray

    processes = _started_in(home)
    ray.shutdown()
    # Ray's agents would linger for a minute.
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _started_in(folder: str) -> list[psutil.Process]:
    """Our children whose command names the folder, and all of theirs."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(folder in word for word in child.cmdline()):
                found += [child, *child.children(recursive=True)]
    return found
