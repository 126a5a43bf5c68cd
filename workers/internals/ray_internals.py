"""Every name of Ray's that Gymwire uses and that Ray does not promise to keep."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from ...envs.errors import GymwireError

TESTED_VERSION = "2.61"
# A method of the GCS, Ray's control server, that takes an empty request and changes nothing.
GCS_READ_METHOD = "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo"
TOKEN_HEADER = "authorization"


def refusal(reason: str) -> GymwireError:
    """The error for a private Ray that is open to others, or that cannot be shown not to be."""
    import ray

    return GymwireError(
        f"The private Ray is not safe to use: {reason}. Set workers.count=0 to run without Ray, or install the "
        f"tested version with `pip install 'ray[default]=={TESTED_VERSION}.*'` (this is {ray.__version__})."
    )


@contextlib.contextmanager
def loopback_and_fresh_token() -> Iterator[None]:
    """The program may have imported Ray, and so read these two settings, before they were made."""
    try:
        from ray._private import ray_constants
        from ray._raylet import AuthenticationTokenLoader  # pyright: ignore[reportAttributeAccessIssue]

        was_enabled = ray_constants.ENABLE_RAY_CLUSTER
        AuthenticationTokenLoader.instance().reset_cache()
    except (ImportError, AttributeError) as error:
        raise refusal(f"it lacks a name that Gymwire needs to close it off ({error})") from None
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_enabled


def start_local(folder: str) -> None:
    """Start a new Ray that keeps its files and sockets in the folder."""
    import ray
    from ray.exceptions import AuthenticationError

    try:
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=folder)
    except AuthenticationError:
        raise refusal("it and this process disagree about the token. Import Ray without RAY_AUTH_MODE set") from None
    except (TypeError, RuntimeError) as error:
        if "_temp_dir" not in str(error):
            raise
        raise refusal(f"it cannot be given a closed folder ({error})") from None


def job_client(address: str, timeout_s: float, around: Callable[[], contextlib.AbstractContextManager[None]]) -> Any:
    """A client of the Jobs API whose every request has a deadline, which Ray's lack, and is made within `around()`."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        """Ray's client, with its one method that sends requests overridden."""

        def _do_request(self, *arguments: Any, **keywords: Any) -> Any:
            with around():
                return super()._do_request(*arguments, timeout=(10, timeout_s), **keywords)

    return Client(address)
