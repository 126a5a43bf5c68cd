"""One background event loop per process, and the way synchronous code waits on it.

The loop has its own thread, so it answers pings between steps and never meets a notebook's loop.
"""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Coroutine, Iterator
from typing import Any

import uvloop

from .portal import await_here, has_portal


@functools.cache
def _start() -> tuple[asyncio.AbstractEventLoop, int | None]:
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=_run, args=(loop,), name="gymwire-loop", daemon=True)
    thread.start()
    return loop, thread.ident


def _run(loop: asyncio.AbstractEventLoop) -> None:
    # On busy cores, each frame would otherwise push its sender aside to wake this thread. Only Linux has the policy.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    loop.run_forever()


# A forked child inherits the loop but not its thread.
os.register_at_fork(after_in_child=_start.cache_clear)


@contextlib.contextmanager
def deadline(timeout_s: float | None) -> Iterator[None]:
    """For synchronous code in a task on the loop. Anywhere else there is nothing that could end its waits."""
    with contextlib.ExitStack() as stack:
        if has_portal():
            timeout = await_here(asyncio.timeout(timeout_s).__aenter__())
            stack.push(lambda *error: await_here(timeout.__aexit__(*error)))
        yield


def spawn(coroutine: Coroutine[Any, Any, None]) -> None:
    """Start a coroutine on the loop, from any thread."""
    asyncio.run_coroutine_threadsafe(coroutine, _start()[0])


def wait[T](coroutine: Coroutine[Any, Any, T], timeout_s: float | None = None) -> T:
    """Run a coroutine on the loop and return its result.

    Called from a task on that loop, as a worker's replicas are, it suspends only that task.
    `timeout_s` is for callers on other threads, and holds even if the loop itself is stuck.
    """
    loop, thread = _start()
    if threading.get_ident() == thread:
        return await_here(coroutine)
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result(timeout_s)
    finally:
        future.cancel()
