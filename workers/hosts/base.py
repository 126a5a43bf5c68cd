"""What the pool expects of any place where a worker lives."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict, Field

from ...envs.errors import GymwireError
from ..worker import Worker, WorkerMethod, WorkerStatus

POLL_S = 0.2
# The calls that come so often that they are pickled in the quick way, which cannot carry a user's class.
COLLECTING = Worker.collect, Worker.collect_quota, Worker.trade


class Placement(BaseModel):
    """The `workers` settings: how many there are, and what each asks of a cluster."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    count: int | None = Field(default=None, ge=0, description="Ray workers (null: 2, or 1 for one replica; 0: no Ray)")
    cpus: float = Field(default=0.25, ge=0, description="the CPUs that each worker reserves")
    resources: dict[str, float] = Field(default={}, description="the custom Ray resources that each worker needs")
    labels: dict[str, str] = Field(default={}, description="the node labels that each worker needs")
    wait_s: float = Field(default=60, gt=0, description="how long a worker may wait for a place on the cluster")

    def count_for(self, replicas: int) -> int:
        return min(2, replicas) if self.count is None else self.count


class Reply(NamedTuple):
    """A worker's answer to a call."""

    result: Any
    error: BaseException | None
    status: WorkerStatus


class WorkerLost(Exception):
    """The worker died, or gave no sign of life in time."""


class NoRoom(GymwireError):
    """No node had what the worker asks for."""


class PoolListener(NamedTuple):
    """The side that waits for the workers, as a host sees it."""

    # Hears of faults and simulator output.
    listen: Callable[[WorkerStatus], None] = lambda _: None
    # Called during every wait, and may raise to end it.
    check: Callable[[], None] = lambda: None


class Host(Protocol):
    """A place where one worker lives, and the way to call it there."""

    def ready(self) -> str:
        """Wait until the worker has a place, and say where that is."""
        ...

    def pack(self, method: WorkerMethod, shared: tuple[Any, ...], receivers: int) -> Any:
        """Arguments that go to several workers, in the form that `send` takes."""

    def send(self, method: WorkerMethod, shared: Any, own: tuple[Any, ...], silence_s: float) -> None: ...

    def poll(self) -> Reply | None:
        """The reply, if it comes within a moment. May raise `WorkerLost`."""

    def interrupt(self) -> None:
        """End the call that the worker is still busy with, if there is one."""

    def close(self, gently: bool = True) -> None: ...


def answer(worker: Worker, method: WorkerMethod, arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    try:
        return method(worker, *arguments), None
    except Exception as error:
        return None, error
    except SystemExit as stop:
        return None, GymwireError(f"The env called {stop!r}.")
