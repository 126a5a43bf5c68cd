"""One env, kept alive through the faults of the outside world."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from ..envs.errors import ConnectionFault, GymwireError
from ..envs.loop import wait
from ..envs.recipe import EnvRecipe
from ..envs.spaces.fitting import fit
from .batches import allocate, each
from .simulators import Simulator

# An endpoint that has never worked gets this long, so that a wrong address fails soon.
FIRST_CONTACT_S = 3
FIRST_CONTACT_TRIES = 3
LONGEST_PAUSE_S = 2


class Fault(NamedTuple):
    kind: str
    where: str
    message: str


class Plan(NamedTuple):
    """What all the replicas of a worker have in common."""

    recipe: EnvRecipe
    # The run's seed, then whatever tells this worker from earlier ones with the same replicas.
    entropy: tuple[int, ...]
    # Whether spaces are reshaped for SB3's policies.
    fitted: bool = True
    # A worker that takes over from another knows that the addresses are right.
    proven: bool = False
    render_mode: str | None = None


class Replica:
    """`observation` is what the next action answers, or None between episodes."""

    env: gymnasium.Env

    def __init__(self, plan: Plan, index: int, simulator: Simulator | None, report: Callable[[Fault], None]) -> None:
        self.plan, self.index, self.simulator, self._report = plan, index, simulator, report
        self.observation: Any = None
        self.reset_info: dict[str, Any] = {}
        self.total_reward, self.length = 0.0, 0
        self.incarnation = 0
        self._built_for: tuple[int | None] | None = None
        self._has_worked, self._shapes_checked = plan.proven, False
        self._failures, self._failing_since = 0, 0.0
        # Set while a replica that has reset after a fault waits to be asked for its next step.
        self._idle_since: float | None = None
        self._reseed()

    def build(self) -> None:
        self._persist(lambda: None)
        self._failures = 0

    def begin(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Start an episode. Without a seed the env goes on from its own generator, if it has been seeded."""

        def reset() -> None:
            chosen = self._seed if seed is None else seed
            self.observation, self.reset_info = self.env.reset(seed=chosen, **({"options": options} if options else {}))

        if self._idle_since:
            self._skip_idle_time(self._idle_since)
        self._persist(reset)
        if not self._has_worked:
            self._has_worked, self._failures = True, 0
        self._idle_since = time.monotonic() if self._failures else None
        self._seed = None
        self.total_reward, self.length = 0.0, 0
        if self.simulator:
            self.simulator.has_answered = True
        if not self._shapes_checked:
            each(_check_shape, allocate(self.env.observation_space), self.observation)
            self._shapes_checked = True

    def step(self, action: Any) -> tuple[Any, bool, bool, dict[str, Any]]:
        """The reward, the two endings and the info. After a `ConnectionFault` there is no episode."""
        if self._idle_since:
            self._skip_idle_time(self._idle_since)
        try:
            self.observation, reward, terminated, truncated, info = self.env.step(action)
        except ConnectionFault as fault:
            self._failed(fault)
            raise
        self._failures = 0
        self.total_reward += float(reward)
        self.length += 1
        return reward, terminated, truncated, info

    def abandon(self) -> None:
        """Give up the episode. The next one starts from a new seed."""
        self.observation = None
        self.incarnation += 1
        self._reseed()

    def close(self) -> None:
        if self._built_for:
            self._built_for = None
            with contextlib.suppress(OSError):
                self.env.close()

    def _reseed(self) -> None:
        seed, *others = self.plan.entropy
        self.rng = np.random.default_rng(
            np.random.SeedSequence(seed, spawn_key=(self.index, self.incarnation, *others))
        )
        self._seed: int | None = int(self.rng.integers(2**31))

    def _skip_idle_time(self, since: float) -> None:
        """A long update is no sign of the outside's failing."""
        self._failing_since += time.monotonic() - since
        self._idle_since = None

    def _persist(self, attempt: Callable[[], None]) -> None:
        while True:
            try:
                if self._failures:
                    self._recover()
                elif not self._has_worked:
                    self._failing_since = time.monotonic()
                port = self.simulator.port if self.simulator else None
                if self._built_for != (port,):
                    self.close()
                    env = self.plan.recipe.build(self.index, port, self.plan.render_mode)
                    self.env, self._built_for = env, (port,)
                    self.env = fit(env) if self.plan.fitted else env
                return attempt()
            except ConnectionFault as fault:
                self._failed(fault)

    def _recover(self) -> None:
        if self._failures > 1:
            booting = self.simulator and not self.simulator.has_answered
            wait(asyncio.sleep(min(0.01 * 2 ** min(self._failures, 10), 0.1 if booting else LONGEST_PAUSE_S)))
        simulator = self.simulator
        if simulator and (code := simulator.exit_code()) is not None:
            if not self._has_worked and not simulator.has_answered:
                raise GymwireError(f"env.launch ended with code {code} before it answered. {simulator.last_words()}")
            self._report(Fault("simulator", f"replica {self.index}", f"the simulator ended with code {code}"))
            if not simulator.has_answered:
                wait(asyncio.sleep(LONGEST_PAUSE_S))
            if simulator.exit_code() is not None:
                simulator.restart()
        elif simulator and self._has_worked:
            # Another replica may have restarted it meanwhile.
            silent_s = time.monotonic() - max(self._failing_since, simulator.started_at)
            if silent_s > self.plan.recipe.launch_timeout_s:
                self._report(Fault("simulator", f"replica {self.index}", f"the simulator hung for {silent_s:.0f} s"))
                simulator.restart()

    def _failed(self, fault: ConnectionFault) -> None:
        recipe, simulator, now = self.plan.recipe, self.simulator, time.monotonic()
        if self._has_worked and not self._failures:
            self._failing_since = now
        self._failures += 1
        if not recipe.typed_class():
            # Nothing says that a plain env can reconnect, so it is built again.
            self.close()
        booting = simulator is not None and not simulator.has_answered and fault.kind in ("unreachable", "dropped")
        if not booting:
            self._report(Fault(fault.kind, f"replica {self.index}", str(fault)))
        # Waiting for the first contact must not shift the seeds, or they would depend on timing.
        if self._has_worked:
            self.abandon()

        failing_s = now - self._failing_since
        words = f" {simulator.last_words()}" if simulator else ""
        if self._has_worked:
            if failing_s > recipe.patience_s:
                raise GymwireError(f"No step for {failing_s:.0f} s (env.patience_s). The last fault: {fault}.{words}")
        elif booting:
            if failing_s > recipe.launch_timeout_s:
                raise GymwireError(
                    f"env.launch has not answered in {failing_s:.0f} s (env.launch_timeout_s): {fault}.{words}"
                )
        elif failing_s > FIRST_CONTACT_S and (fault.kind == "unreachable" or self._failures >= FIRST_CONTACT_TRIES):
            advice = "Check env.connection, and that the other side is running."
            if fault.kind != "unreachable":
                advice = "The other side takes the connection, and must then answer the request to reset."
            if self.index:
                advice += " If it serves one connection at a time, set env.replicas=1."
            raise GymwireError(f"No first frame: {fault}. {advice}")


def _check_shape(expected: np.ndarray, observed: Any) -> None:
    """NumPy would silently spread a too small observation over its row."""
    if np.size(observed) != expected.size or np.squeeze(observed).shape != expected.squeeze().shape:
        raise GymwireError(
            f"The env's observation has the shape {np.shape(observed)}, but its space says {expected.shape}."
        )
