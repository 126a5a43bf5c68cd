"""`gymwire submit`: the same overrides, as a job on a Ray cluster."""

import asyncio
import json
import logging
import os
import shlex
import sys
import time
from typing import Any

from pydantic import Field

from ...envs.errors import GymwireError
from ..config.overrides import parse, take
from ..config.preflight import build_callbacks, preflight
from ..config.settings import Section, validate
from ..display import say
from ..shipping import shipment
from .arguments import read_arguments

ARGUMENTS_FILE = "gymwire-arguments.json"
REQUEST_S = 120
# Ray's default of 3 s between SIGTERM and SIGKILL is too short to write a large checkpoint.
STOP_S = 120


class Options(Section):
    address: str = Field(pattern=r"^https?://", description="the cluster's dashboard, as http://HEAD:8265")
    detach: bool = False


def main(words: list[str]) -> int:
    own = [word for word in words if word.partition("=")[0] in Options.model_fields]
    options = validate(Options, take([parse(word) for word in own], *Options.model_fields))
    words = [word for word in words if word not in own]

    arguments, settings = read_arguments(words), None
    # A resumed run's config is with the run, which may be only where the cluster can see it.
    if not take(arguments.overrides, "resume"):
        for config in arguments.configs(lenient=True):
            settings = config.settings
            preflight(settings, here=False)
            build_callbacks(settings)

    with shipment(settings) as folder:
        (folder / ARGUMENTS_FILE).write_text(json.dumps(words))
        client = _client(options.address)
        # Nodes on this machine, or with the same layout, have this very interpreter. Others use their own.
        python = f'"$(command -v {shlex.quote(sys.executable)} || echo python)"'
        job = client.submit_job(
            entrypoint=f"exec {python} -m gymwire.train.cli train --arguments-file {ARGUMENTS_FILE}",
            runtime_env={"working_dir": str(folder), "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_S)}},
        )
    at = f"--address {shlex.quote(options.address)}"
    say(f"Submitted {job}\n  follow: ray job logs {at} --follow {job}\n  stop:   ray job stop {at} {job}")
    if options.detach:
        return 0
    try:
        asyncio.run(_stream(client, job))
        return _exit_status(client, job)
    except KeyboardInterrupt:
        say(f"\nThe job goes on. Stop it with: ray job stop {at} {job}")
        return 130


def _client(address: str) -> Any:
    # These would win over the address that the user typed.
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(name, None)
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return super()._do_request(*args, timeout=(10, REQUEST_S), **kwargs)
            except AuthenticationError:
                advice = "Set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN to the cluster's token."
                raise GymwireError(f"{address} refused the request: the token is missing or wrong. {advice}") from None
            except OSError as error:
                raise GymwireError(f"No Ray dashboard answers at address={address} ({type(error).__name__}).") from None

    logging.getLogger("ray").setLevel(logging.ERROR)
    try:
        return Client(address)
    except (RuntimeError, OSError, ValueError) as error:
        raise GymwireError(f"address={address} does not answer as a Ray dashboard: {error}") from None


async def _stream(client: Any, job: str) -> None:
    async for text in client.tail_job_logs(job):
        print(text, end="", flush=True)


def _exit_status(client: Any, job: str) -> int:
    deadline = time.monotonic() + REQUEST_S
    while not (info := client.get_job_info(job)).status.is_terminal():
        if time.monotonic() > deadline:
            raise GymwireError(
                f"The log of {job} broke off, and the job is still {info.status}. Follow it with Ray's command."
            )
        time.sleep(0.2)
    say(f"Job {job}: {info.status}")
    if info.status == "SUCCEEDED":
        return 0
    if info.driver_exit_code is None and info.message:
        say(info.message, error=True)
    return info.driver_exit_code if 0 < (info.driver_exit_code or 0) < 256 else 1
