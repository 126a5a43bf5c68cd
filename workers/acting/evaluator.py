"""Evaluating on a worker. Each episode runs in an env as the config builds it, which training has not changed."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..worlds.isolation import fingerprint
from ..worlds.replica import OutOfPatience, Replica, Vacant
from .actor import Actor
from .crowd_player import CrowdPlayer
from .eval_episodes import EvalEpisode, Player
from .jobs import ReplicaJob
from .scheduler import Scheduler

# One more connection may take this long for its first frame, or three times as long as the training one took.
LEAST_ADMISSION_S = 5


class EvalTerms(NamedTuple):
    """The conditions of one evaluation."""

    max_steps: int
    # Whether to use the training connections. Otherwise each gets one more beside it, if the outside takes that.
    borrows: bool
    # No training follows, so its envs can make room.
    is_last: bool = False
    # Whether a replica that has run out of patience just leaves its seeds unplayed.
    outlives_replicas: bool = False
    # For crowds, the agents on one seed beyond which no latecomer is scored. 0 for other worlds.
    agents: int = 0


class Evaluator:
    """The player of a worker's share of an evaluation, which finds each seed an env to run in.

    `guest_of(replica)` is a context with a new replica beside a training one, and its own simulator if it needs one.
    `lending(row)` is one in which training leaves that replica alone.
    """

    def __init__(
        self,
        replicas: Sequence[Replica],
        scheduler: Scheduler,
        guest_of: Callable[[Replica], contextlib.AbstractContextManager[Replica]],
        lending: Callable[[int], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self._replicas, self._scheduler, self._guest_of, self._lending = replicas, scheduler, guest_of, lending
        self.has_borrowed = False
        # The rows whose outside has turned one more connection away. It is not asked again.
        self._full: set[int] = set()
        self._crowd_players: dict[int, CrowdPlayer] = {}
        # By row, how such an env answered some moves before training, if it does so repeatably.
        self._fingerprints: dict[int, bytes] = {}

    def note_fingerprints(self) -> None:
        """For envs that will be lent whole. It shows later whether one has changed itself, as with a curriculum."""

        def note(row: int) -> None:
            replica = self._replicas[row]
            if replica.ready().typed and replica.first_reset_s is None:
                replica.begin(0)
            if not replica.ready().is_separable() and (first := fingerprint(replica)) and first == fingerprint(replica):
                self._fingerprints[row] = first

        self._scheduler.map(note, range(len(self._replicas)))

    def evaluate(self, actor: Actor, terms: EvalTerms, seeds: Mapping[int, Sequence[int]]) -> list[EvalEpisode]:
        """`seeds` by the row of the replica that stands for them."""
        episodes: list[EvalEpisode] = []
        if not self._shares_a_server and terms.is_last and not terms.borrows:
            self._scheduler.map(lambda row: self._retire(self._replicas[row]), range(len(self._replicas)))
        # Envs that never wait gain nothing from taking turns, and may share the process's random generators.
        for rows in [list(seeds)] if self._scheduler.overlapped else [[row] for row in seeds]:
            jobs = {row: self._play(row, seeds[row], actor, terms, episodes) for row in rows}
            self._scheduler.run(jobs, self._act_in_crowds if terms.agents else actor.act)
        return episodes

    def _play(
        self, row: int, seeds: Sequence[int], actor: Actor, terms: EvalTerms, episodes: list[EvalEpisode]
    ) -> ReplicaJob:
        """A replica is kept only for as long as its own episodes take."""
        try:
            with contextlib.ExitStack() as lease:
                replica = self._untouched(row, terms, lease)
                lease.enter_context(replica.impatient())
                is_alone = not self._scheduler.overlapped
                if terms.agents:
                    player = CrowdPlayer(replica, actor, terms.max_steps, is_alone, terms.agents)
                    self._crowd_players[row] = player
                else:
                    player = Player(replica, actor, row, terms.max_steps, is_alone)
                yield from player.play(seeds, episodes)
        except OutOfPatience as error:
            if not (terms.outlives_replicas or isinstance(error, Vacant)):
                raise

    def _act_in_crowds(self, rows: list[int]) -> None:
        for row in rows:
            self._crowd_players[row].act()

    def _untouched(self, row: int, terms: EvalTerms, lease: contextlib.ExitStack) -> Replica:
        replica = self._replicas[row]
        if terms.is_last and replica.first_reset_s is None:
            lease.enter_context(self._lending(row))
            return replica
        if not (terms.borrows or row in self._full):
            guest = lease.enter_context(self._guest_of(replica))
            timeout_s = max(LEAST_ADMISSION_S, 3 * (replica.first_reset_s or 0))
            if not self._shares_a_server or guest.is_admitted(timeout_s):
                return guest
            self._full.add(row)
        lease.enter_context(self._lending(row))
        self.has_borrowed = True
        is_unchanged = not replica.journal.calls
        if is_unchanged and row in self._fingerprints:
            is_unchanged = fingerprint(replica) in (self._fingerprints[row], None)
        lease.enter_context(replica.lent(is_unchanged))
        return replica

    def _retire(self, replica: Replica) -> None:
        if replica.first_reset_s is not None:
            replica.close()
            if replica.simulator and replica.spec.recipe.launch_per == "replica":
                replica.simulator.terminate()

    @functools.cached_property
    def _shares_a_server(self) -> bool:
        """Whether a replica beside a training one would be one more client of the same outside."""
        return self._scheduler.overlapped and not self._replicas[0].spec.recipe.has_own_simulators()
