"""`gymwire submit`: the same overrides, as a job on a Ray cluster."""

import asyncio
import contextlib
import json
import logging
import os
import shlex
import sys
import time
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from ...envs.errors import GymwireError
from ...envs.scrubbing import printable
from ...workers.internals.ray_internals import job_client
from ..cluster.shipping import shipment
from ..config.overrides import parse, take
from ..config.preflight import build_callbacks, preflight
from ..config.settings import Section, validate
from .arguments import read_job
from .display import say

ARGUMENTS_FILE = "gymwire-arguments.json"
FROM_FILE = f"--arguments-file {ARGUMENTS_FILE}"
REQUEST_S = 120
SILENCE_S = 30
# Ray's default of 3 s between SIGTERM and SIGKILL is too short to write a large checkpoint.
STOP_S = 120


class Options(Section):
    """The arguments of `submit` that are not those of `train`."""

    address: str = Field(pattern=r"^https?://", description="the cluster's dashboard, as http://HEAD:8265")
    detach: bool = False


def main(words: list[str]) -> int:
    own = [word for word in words if word.partition("=")[0] in Options.model_fields]
    options = validate(Options, take([parse(word) for word in own], *Options.model_fields))
    words = [word for word in words if word not in own]

    arguments = read_job(words)
    # A resumed run's config is with the run, which may be only where the cluster can see it.
    runs = [] if take(arguments.overrides, "resume") else [each.settings for each in arguments.configs(lenient=True)]
    for settings in runs:
        preflight(settings, here=False)
        build_callbacks(settings)

    with shipment(*runs) as folder:
        # In a file, the words pass no shell, and their secrets stay out of Ray's job listing.
        (folder / ARGUMENTS_FILE).write_text(json.dumps(words))
        client = _client(options.address)
        # `.venv/bin/ray start` does not put its environment on the PATH, so a head that has ours uses that.
        ours = shlex.quote(sys.executable if sys.prefix != sys.base_prefix else "python")
        job = client.submit_job(
            entrypoint=f'exec "$(command -v {ours} || echo python)" -m gymwire.train.cli train {FROM_FILE}',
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

    @contextlib.contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise GymwireError(
                f"The token for {address} is missing or wrong. Set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN to the "
                "cluster's token, or RAY_AUTH_MODE=disabled if it has none."
            ) from None
        except (OSError, RuntimeError, ValueError) as error:
            raise GymwireError(f"No Ray dashboard answers at address={address}: {error}") from None

    for handler in logging.getLogger("ray").handlers:
        handler.setLevel(logging.ERROR)
    with explained():
        return job_client(address, REQUEST_S, explained)


async def _stream(client: Any, job: str) -> None:
    from aiohttp import ClientError

    shown = 0
    # If the stream breaks, the job's status says whether anything was missed.
    with contextlib.suppress(RuntimeError, ClientError):
        # A network that drops out can leave a stream open and dead, so a silent one is asked for again, from its start.
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SILENCE_S) as silence:
                    received = 0
                    async for text in client.tail_job_logs(job):
                        print(printable(text[max(shown - received, 0) :]), end="", flush=True)
                        received += len(text)
                        shown = max(shown, received)
                        silence.reschedule(asyncio.get_running_loop().time() + SILENCE_S)
                return
            # This raises if the dashboard itself is gone.
            client.get_job_status(job)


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
    # There is none for a job that was stopped or never started, and a negative one for a signal.
    return max(info.driver_exit_code or 1, 1)
