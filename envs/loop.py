"""One background event loop per process, and the way synchronous code waits on it.

The loop has its own thread, so it answers pings between steps and never meets a notebook's loop.
"""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Coroutine
from typing import Any

import greenback
import uvloop


@functools.cache
def _start() -> tuple[asyncio.AbstractEventLoop, int | None]:
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="gymwire-loop", daemon=True)
    thread.start()
    return loop, thread.ident


# A forked child inherits the loop but not its thread.
os.register_at_fork(after_in_child=_start.cache_clear)


def deadline(timeout_s: float | None) -> contextlib.AbstractContextManager[Any]:
    """For synchronous code in a task on the loop. Anywhere else there is nothing that could end its waits."""
    return greenback.async_context(asyncio.timeout(timeout_s)) if greenback.has_portal() else contextlib.nullcontext()


def wait[T](coroutine: Coroutine[Any, Any, T], timeout_s: float | None = None) -> T:
    """Run a coroutine on the loop and return its result.

    Called from a task on that loop, as a worker's replicas are, it suspends only that task.
    `timeout_s` is for callers on other threads, and holds even if the loop itself is stuck.
    """
    loop, thread = _start()
    if threading.get_ident() == thread:
        return greenback.await_(coroutine)
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result(timeout_s)
    finally:
        future.cancel()
