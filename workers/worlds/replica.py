"""One env, kept alive through the faults of the outside world."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from ...envs.adapters.real_time import Beat, RealTimeEnv
from ...envs.connections.pairing import QUIET_S
from ...envs.errors import ConnectionFault, EpisodeRestarted, GymwireError, NoClient, ProtocolError
from ...envs.loop import deadline, wait
from ..batches import allocate, each
from .calls import CallJournal, EnvCall
from .early_begin import EarlyBegin
from .random_play import random_action, random_actions
from .simulators import Simulator
from .spec import ReplicaSpec
from .stack import EnvStack
from .tally import EpisodeTally

# An endpoint that has never worked gets this long, so that a wrong address fails soon.
FIRST_CONTACT_S = 3
FIRST_CONTACT_TRIES = 3
LONGEST_PAUSE_S = 2
_ONE_CLIENT_EACH = " Each replica needs a client. If the program connects once, set env.launch_per=replica."


class OutOfPatience(GymwireError):
    """A replica has made no step for `env.patience_s`. It may be tried again, and then raises this at each fault."""


class Vacant(OutOfPatience):
    """A replica that was told not to wait for a client has none."""


class Fault(NamedTuple):
    """One failure of the outside or of a worker, as it is counted and logged."""

    kind: str
    where: str
    message: str


class Replica:
    """One of a run's envs, rebuilt or reconnected after each fault.

    `observation` is what the next action answers, or None between episodes. `length` counts the steps of the
    episode that the algorithm sees, which wrappers may end before the env's own. In a crowd, the observation is a list
    of entries, and an action is one for each agent that they ask.
    """

    env: gymnasium.Env

    def __init__(
        self, spec: ReplicaSpec, index: int, simulator: Simulator | None, report: Callable[[Fault], None]
    ) -> None:
        self.spec, self.index, self.simulator, self._report = spec, index, simulator, report
        self.stack: EnvStack | None = None
        self.journal = CallJournal()
        self.observation: Any = None
        self.reset_info: dict[str, Any] = {}
        self._info: Mapping[str, Any] = {}
        self.length = 0
        self.tally = EpisodeTally()
        self.incarnation = 0
        # How long the first reset took, once there has been one.
        self.first_reset_s: float | None = None
        # Is told how punctual each request to a real-time world was.
        self.on_beat: Callable[[Beat], None] = lambda _: None
        self._has_worked = spec.proven
        self._listens, self._takes_strangers = spec.recipe.listens(), spec.recipe.has_one_door()
        self._awaits_client, self._is_beginning = True, False
        self._early_begin: EarlyBegin | None = None
        self._failures, self._failing_since = 0, 0.0
        # Set while a replica that has reset after a fault waits to be asked for its next step.
        self._idle_since: float | None = None
        self._reseed()

    def ready(self) -> EnvStack:
        """Its env, which is built if there is none."""
        if not self.stack:
            self._persist(lambda: None)
            self._failures = 0
        assert self.stack
        return self.stack

    def begin(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Start an episode. Without a seed the env goes on from its own generator, if it has been seeded."""
        if not (self._finish_early_begin() and seed is None):
            self._begin(seed, options)

    def begin_early(self) -> None:
        """On the event loop: look for a client and start its episode, while the caller goes on. `begin` waits for that.

        Raises any error of the last such try. How long a client may take to come is for the caller to say.
        """

        def begin() -> bool:
            with contextlib.suppress(OutOfPatience):
                self._begin(None, None)
            return self.has_client()

        if self._early_begin and self._early_begin.has_ended():
            self._finish_early_begin()
        if not (self.has_client() or self._is_beginning or self._early_begin):
            self._early_begin = EarlyBegin(begin)

    def has_client(self) -> bool:
        """Whether it is connected to one that has answered, and no early begin is using that."""
        if self._early_begin and self._is_beginning:
            return False
        session = self.stack and self.stack.typed and self.stack.typed.session
        return bool(session and session.is_open and session.has_begun and self.first_reset_s is not None)

    def step(self, action: Any) -> tuple[float, bool, bool, dict[str, Any]]:
        """The reward, the two endings and the info. After a `ConnectionFault` there is no episode."""
        if self._idle_since:
            self._skip_idle_time(self._idle_since)
        try:
            self.observation, reward, terminated, truncated, info = self.env.step(action)
        except EpisodeRestarted as restart:
            self._restarted(restart.is_whole)
            raise
        except ConnectionFault as fault:
            self._failed(fault)
            raise
        self._failures = 0
        self.length += 1
        self._info = info
        reward = float(reward)
        self.tally.add(reward, terminated or truncated)
        return reward, terminated, truncated, info

    def observations(self) -> list[Any]:
        """The latest observation of each agent that has one."""
        return [entry.observation for entry in self.observation] if self.ready().is_crowd else [self.observation]

    def has_mask(self) -> bool:
        if self.ready().is_crowd:
            return any("action_mask" in entry.info for entry in self.observation)
        return self._given_mask() is not None

    def mask(self) -> np.ndarray:
        """Which actions are legal now. After a `ConnectionFault` there is no episode."""
        return self.ready().fit_mask(self._given_mask(), self.observation)

    def random_action(self, seed: int) -> Any:
        """A legal one, where the env says which those are."""
        if (stack := self.ready()).is_crowd:
            return random_actions(stack, seed, self.observation, self.spec.is_masked)
        return random_action(stack, seed, self.mask, self.spec.is_masked)

    @contextlib.contextmanager
    def impatient(self) -> Iterator[None]:
        """Meanwhile it raises `Vacant` where it would wait for some client to connect."""
        self._awaits_client = False
        try:
            yield
        finally:
            self._awaits_client = True

    def abandon(self) -> None:
        """Give up the episode. The next one starts from a new seed."""
        self.incarnation += 1
        self.rewind()

    def rewind(self) -> None:
        """Give up the episode. The next one starts from the seed that this incarnation began with."""
        self.observation = None
        self.tally.discard()
        self._reseed()

    def call(self, call: EnvCall) -> Any:
        """A callback's call, which is made again on any env that takes this one's place."""
        result = self.ready().run(call)
        self.journal.add(call)
        return result

    def confirm_pairing(self, quiet_s: float = QUIET_S) -> bool:
        """False if the other side has hung up, so that nobody can tell."""
        return not (self.stack and self.stack.typed) or self.stack.typed.session.confirm_pairing(quiet_s)

    def is_seen_in_step(self) -> bool:
        """The same without waiting, for one that is in the middle of a request."""
        return not (self.stack and self.stack.typed) or self.stack.typed.session.is_seen_in_step()

    def is_admitted(self, timeout_s: float) -> bool:
        """Whether one try at connecting gets a first frame. A server that is full hangs up, objects or stays silent."""
        try:
            with deadline(timeout_s):
                self._built().env.reset(seed=self._seed)
        except Exception:
            self.close()
        return self.stack is not None

    @contextlib.contextmanager
    def lent(self, is_unchanged: bool) -> Iterator[None]:
        """Meanwhile its env is as the config builds it, and no second connection is opened. The episode is cut.

        An env that cannot hand its connection over is used as it is if it `is_unchanged`, and else built again.
        """
        training, spec, journal = self.ready(), self.spec, self.journal
        self.spec, self.journal = spec.for_evaluation(), CallJournal()
        if training.is_separable():
            self._use(EnvStack(self.spec, self.index, training.port))
            _hand_over(training, self.ready())
        elif not is_unchanged:
            self.close()
        try:
            yield
        finally:
            self.spec, self.journal = spec, journal
            if training.is_separable() and self.stack and training.port == self.stack.port:
                _hand_over(self.stack, training)
                self._use(training)
            elif self.stack is not training:
                self.close()
            self.abandon()

    def stop_looking(self) -> None:
        """On the event loop: end what `begin_early` has started."""
        early, self._early_begin = self._early_begin, None
        if early:
            early.cancel()

    def rest(self) -> None:
        """For a real-time world that will get no action for a while."""
        if self.stack and isinstance(self.stack.typed, RealTimeEnv):
            self.stack.typed.rest()

    def close(self) -> None:
        stack, self.stack, self.observation = self.stack, None, None
        self.tally.discard()
        if stack:
            stack.close()

    def _finish_early_begin(self) -> bool:
        early, self._early_begin = self._early_begin, None
        return bool(early) and early.finish()

    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> None:
        if self._idle_since:
            self._skip_idle_time(self._idle_since)
        if seed is not None:
            self.tally.take()
            self.tally.discard()
        self._is_beginning = True
        try:
            self._persist(lambda: self._reset(self._seed if seed is None else seed, options))
        finally:
            self._is_beginning = False
        if not self._has_worked:
            self._has_worked, self._failures = True, 0
        self._idle_since = time.monotonic() if self._failures else None
        self._seed = None
        if self.simulator:
            self.simulator.has_answered = True

    def _restarted(self, is_whole: bool) -> None:
        if is_whole:
            self.tally.end()
            self.observation = None
        else:
            self.abandon()
            # The world's new episode has begun, and a seed would begin yet another.
            self._seed = None

    def _given_mask(self) -> Any:
        try:
            return self.ready().given_mask(self._info)
        except ConnectionFault as fault:
            self._failed(fault)
            raise

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        meter, started = self._built().meter, time.monotonic()
        if seed is not None and meter:
            meter.cut()
        self._reset_stack(seed, options)
        if meter and meter.is_cut:
            # A wrapper that is in the middle of a game has answered the reset itself. This shows it the game's end.
            self.env.step(self.random_action(0))
            self._reset_stack(seed, options)
            meter.is_cut = False
        if self.first_reset_s is None:
            self.first_reset_s = time.monotonic() - started
            for observation in self.observations():
                each(_check_shape, allocate(self.env.observation_space), observation)

    def _reset_stack(self, seed: int | None, options: dict[str, Any] | None) -> None:
        self._built().is_used = True
        with self.tally.resetting():
            self.observation, self.reset_info = self.env.reset(seed=seed, **({"options": options} if options else {}))
        self.length, self._info = 0, self.reset_info

    def _built(self) -> EnvStack:
        port = self.simulator.port if self.simulator else None
        if not self.stack or self.stack.port != port:
            self.close()
            self._use(EnvStack(self.spec, self.index, port))
            self._repeat_calls()
        assert self.stack
        return self.stack

    def _use(self, stack: EnvStack) -> None:
        self.stack, self.env, self.tally.meter = stack, stack.env, stack.meter
        if isinstance(stack.typed, RealTimeEnv):
            stack.typed.on_beat = lambda beat: self.on_beat(beat)

    def _repeat_calls(self) -> None:
        if not (self.stack and self.journal.calls):
            return
        # They were first made on an env that had been reset.
        self.env.reset(seed=self._seed)
        lost = dict.fromkeys(self.journal.shortened, "only its newest calls were kept")
        for call in self.journal.calls:
            try:
                self.stack.run(call)
            except ConnectionFault:
                raise
            except Exception as error:
                # Such as a question about the last step, of which the new env has none.
                lost[call.name] = f"{type(error).__name__}: {error}"
        for name, reason in lost.items():
            self._report(
                Fault("calls", f"replica {self.index}", f"{name} was not fully repeated on the new env: {reason}")
            )

    def _reseed(self) -> None:
        seed, *others = self.spec.entropy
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
                self._built()
                return attempt()
            except ConnectionFault as fault:
                self._failed(fault)
            except ProtocolError as error:
                if not self._takes_strangers or (
                    self.stack and self.stack.typed and self.stack.typed.session.has_begun
                ):
                    raise
                self.close()
                self._failed(ConnectionFault(f"a client was sent away at its first frame. {error}", "stray"))

    def _recover(self) -> None:
        # Waiting for a client is a pause in itself.
        if self._failures > 1 and not self._listens:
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
            if silent_s > self.spec.recipe.launch_timeout_s:
                self._report(Fault("simulator", f"replica {self.index}", f"the simulator hung for {silent_s:.0f} s"))
                simulator.restart()

    def _failed(self, fault: ConnectionFault) -> None:
        recipe, simulator, now = self.spec.recipe, self.simulator, time.monotonic()
        if self._has_worked and not self._failures:
            self._failing_since = now
        self._failures += 1
        if not recipe.typed_class() or not (self.stack and self.stack.is_used):
            # Nothing says that a plain env can reconnect, so it is built again. So is one that may lack its calls.
            self.close()
        booting = simulator is not None and not simulator.has_answered and fault.kind in ("unreachable", "dropped")
        is_vacant = isinstance(fault, NoClient)
        if not (booting or is_vacant):
            self._report(Fault(fault.kind, f"replica {self.index}", str(fault)))
        # Waiting for the first contact must not shift the seeds, or they would depend on timing.
        if self._has_worked:
            self.abandon()

        failing_s = now - self._failing_since
        words = f" {simulator.last_words()}" if simulator else ""
        if self._takes_strangers:
            self._wait_for_strangers(fault, failing_s)
        elif self._has_worked:
            if failing_s > recipe.patience_s:
                raise OutOfPatience(f"No step for {failing_s:.0f} s (env.patience_s). The last fault: {fault}.{words}")
        elif booting or is_vacant:
            if failing_s > recipe.launch_timeout_s:
                words += _ONE_CLIENT_EACH * (is_vacant and recipe.launch_per == "worker")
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

    def _wait_for_strangers(self, fault: ConnectionFault, failing_s: float) -> None:
        recipe = self.spec.recipe
        if recipe.launch and not self._has_worked and failing_s > recipe.launch_timeout_s:
            raise OutOfPatience(
                f"No first frame in {failing_s:.0f} s (env.launch_timeout_s): {fault}.{_ONE_CLIENT_EACH}"
            )
        if failing_s > recipe.patience_s:
            raise OutOfPatience(f"No step for {failing_s:.0f} s (env.patience_s): {fault}.")
        if not self._awaits_client:
            raise Vacant(str(fault))


def _hand_over(giver: EnvStack, taker: EnvStack) -> None:
    assert giver.typed and taker.typed
    taker.typed.session.take_over(giver.typed.session)


def _check_shape(expected: np.ndarray, observed: Any) -> None:
    """NumPy would silently spread a too small observation over its row."""
    if np.size(observed) != expected.size or np.squeeze(observed).shape != expected.squeeze().shape:
        raise GymwireError(
            f"The env's observation has the shape {np.shape(observed)}, but its space says {expected.shape}."
        )
