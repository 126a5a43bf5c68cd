"""A plain env that blocks, on a thread of its own."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

import gymnasium

from ..errors import FAULTS, ConnectionFault, as_fault
from ..loop import wait
from ..threads import DaemonThread


class Threaded(gymnasium.Wrapper):
    """An env that blocks on its own sockets, built and run on its own thread under a deadline."""

    def __init__(self, build: Callable[[], gymnasium.Env], timeout_s: float) -> None:
        self._thread = DaemonThread()
        self._timeout_s = timeout_s
        self._stuck = False
        try:
            super().__init__(self.run(build))
        except BaseException as error:
            self._thread.stop()
            if isinstance(error, ConnectionFault):
                error.kind = "unreachable"
            raise

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.run(functools.partial(self.env.reset, seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self.run(self.env.step, action)

    def render(self) -> Any:
        return self.run(self.env.render)

    def close(self) -> None:
        if self._stuck:
            # A stuck call holds the env's own thread. Closing from another one is what ends that call.
            self._thread.stop()
            self._thread, self._timeout_s = DaemonThread(), min(self._timeout_s, 1)
        try:
            self.run(self.env.close)
        finally:
            self._thread.stop()

    def run[T](self, function: Callable[..., T], *args: Any) -> T:
        """Any call, on the env's thread and under its deadline."""

        async def guarded() -> T:
            call, self._stuck = self._thread.call(function, *args), True
            try:
                async with asyncio.timeout(self._timeout_s):
                    return await call
            finally:
                self._stuck = call.cancelled()

        try:
            return wait(guarded())
        except FAULTS as error:
            raise as_fault(error, self._timeout_s) from None
