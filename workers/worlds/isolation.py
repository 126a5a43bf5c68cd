"""Finding out whether each replica has a world of its own.

One replica is watched while it plays a few seeded steps. What it sees must not depend on what the others do.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...envs.errors import ConnectionFault
from ...envs.loop import deadline
from ...envs.portal import has_portal
from ..batches import each
from ..randomness import seeded_globally
from .replica import Replica

# A slow outside gets fewer steps and rounds, down to the least.
STEPS, LEAST_STEPS, STEPS_S = 10, 4, 2
ROUNDS, LEAST_ROUNDS, ROUNDS_S = 10, 3, 3
# The steps that an opening which never changes is played for, and the least wait for one that is made alone.
STILL_STEPS, LEAST_STALL_S = 300, 2
# How often a trace is begun before faults leave the question open.
TRIES = 5


class WorldVerdict(Enum):
    """The answer to whether each replica has a world of its own."""

    SEPARATE = "yes"
    SHARED = "no"
    DISTURBED = "unknown, since another replica changes an episode, perhaps only through a shared random generator"
    UNKNOWN = "unknown, since an episode does not repeat from its seed"
    STILL = "unknown, since the first frames of an episode are all the same"
    REAL_TIME = "unknown, since no episode repeats in real time"
    CUT = "unknown, since faults cut the test, or one replica cannot step while the others wait"


class MoveResult(NamedTuple):
    """What a move led to."""

    # Of what the env itself showed and paid. Empty after a reset.
    digest: bytes = b""
    ended: bool = False
    # No reply came within the move's own deadline.
    stalled: bool = False


class Move(NamedTuple):
    """A reset with the seed, or a step whose action is drawn from it."""

    resets: bool
    seed: int
    timeout_s: float | None = None

    def make(self, replica: Replica) -> MoveResult | None:
        """None after a fault."""
        try:
            if self.resets or replica.observation is None:
                replica.begin(self.seed)
                return MoveResult() if self.resets else None
            with deadline(self.timeout_s):
                reward, terminated, truncated, _ = replica.step(replica.random_action(self.seed))
        except ConnectionFault:
            return None
        except TimeoutError:
            if self.timeout_s is None or not has_portal():
                raise
            replica.close()
            return MoveResult(stalled=True)
        digest = _digest(replica.tally.meter.latest if replica.tally.meter else (*replica.observations(), reward))
        if terminated or truncated:
            replica.begin(self.seed)
        return MoveResult(digest, bool(terminated or truncated))

    def make_alone(self, replica: Replica) -> MoveResult | None:
        """For envs that take turns. Sharing the process's random generators is not sharing a world."""
        with seeded_globally(self.seed):
            return self.make(replica)


# Makes the watched replica's move and that of all the others at once. Returns what the former saw.
Turn = Callable[[Move | None, Move | None], MoveResult | None]
Script = Iterator[tuple[Move | None, Move | None]]


def fingerprint(replica: Replica) -> bytes | None:
    """What a replica shows, inside and outside its wrappers, over the same few moves. None after a fault."""
    seen = b""
    for move in (Move(True, 0), *(Move(False, step) for step in range(STEPS))):
        if not (result := move.make(replica)):
            return None
        seen += result.digest + _digest((*replica.observations(), result.ended))
    return seen


class _Cut(Exception):
    """Faults cut every try, or a step stalled."""


def judge(turn: Turn, is_connected: Callable[[], bool]) -> WorldVerdict:
    try:
        return _Experiment(turn).run(is_connected)
    except _Cut:
        return WorldVerdict.CUT


class _Experiment:
    """One test for a shared world."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self._steps, self._slowest_s = turn, STEPS, 0.0

    def run(self, is_connected: Callable[[], bool]) -> WorldVerdict:
        # Everybody steps in these two, which suits an outside that waits for all its clients.
        in_company = self._trace(self._in_company, shortens=True)
        if _is_still(in_company):
            # Such as a title screen, which would look the same in a shared world.
            self._steps = STILL_STEPS
            in_company = self._trace(self._in_company, shortens=True)
        if in_company == self._trace(partial(self._interrupted, 0)):
            return WorldVerdict.STILL if _is_still(in_company) else WorldVerdict.SEPARATE
        # Chance must not pass for proof, so each round has to show the same.
        alone, until, is_replaced = self._trace(self._alone), time.monotonic() + ROUNDS_S, True
        for number in range(1, ROUNDS + 1):
            if self._trace(self._alone) != alone:
                return WorldVerdict.UNKNOWN
            is_replaced = is_replaced and _begin_alike(self._trace(partial(self._overtaken, number)), alone)
            if not is_replaced and self._trace(partial(self._interrupted, number)) == alone:
                return WorldVerdict.UNKNOWN
            if number >= LEAST_ROUNDS and time.monotonic() > until:
                break
        return WorldVerdict.SHARED if is_replaced or not is_connected() else WorldVerdict.DISTURBED

    def _alone(self) -> Script:
        yield Move(True, 0), None
        for step in range(self._steps):
            yield self._step_alone(step), None

    def _step_alone(self, seed: int) -> Move:
        """An outside that waits for all its clients will never answer."""
        return Move(False, seed, max(LEAST_STALL_S, 10 * self._slowest_s))

    def _in_company(self) -> Script:
        yield Move(True, 0), Move(True, 1000)
        for step in range(self._steps):
            yield Move(False, step), Move(False, 1000 + step)

    def _interrupted(self, number: int) -> Script:
        theirs = 1000 * (number + 2)
        yield Move(True, 0), Move(True, theirs)
        for step in range(self._steps):
            if step == 2:
                yield None, Move(True, theirs + 1)
            yield Move(False, step), Move(False, theirs + step)

    def _overtaken(self, number: int) -> Script:
        """The others start the episode of `_alone`. If the watched replica goes on in it, its own is gone."""
        yield Move(True, number), None
        yield self._step_alone(number), None
        yield None, Move(True, 0)
        for step in range(self._steps):
            yield self._step_alone(step), None

    def _trace(self, script: Callable[[], Script], shortens: bool = False) -> list[MoveResult]:
        """What the watched replica's last steps led to."""
        for _ in range(TRIES):
            results, until = [], 0.0
            for watched, others in script():
                started, result = time.monotonic(), self._turn(watched, others)
                if result and result.stalled:
                    raise _Cut
                if watched and not watched.resets:
                    self._slowest_s = max(self._slowest_s, time.monotonic() - started)
                until = until or time.monotonic() + STEPS_S
                if watched and result is None:
                    break
                results += [result] if result and result.digest else []
                if shortens and len(results) >= LEAST_STEPS and time.monotonic() > until:
                    self._steps = len(results)
                    return results
            else:
                return results[-self._steps :]
        raise _Cut


def _is_still(results: list[MoveResult]) -> bool:
    return len({result.digest for result in results}) == 1


def _begin_alike(first: list[MoveResult], second: list[MoveResult]) -> bool:
    """Up to an ending in either, since a time limit counts on our side of the connection."""
    for one, other in zip(first, second, strict=True):
        if one.digest != other.digest or one.ended or other.ended:
            return one.digest == other.digest
    return True


def _digest(seen: Any) -> bytes:
    whole = hashlib.sha256()

    def add(part: Any) -> None:
        array = np.asarray(part)
        whole.update(repr(part).encode() if array.dtype == object else array.tobytes())

    each(add, seen)
    return whole.digest()
