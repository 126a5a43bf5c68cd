"""A worker's streams where they go on from one request to the next, for each kind of world."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ..worlds.replica import Replica
from .actor import Actor
from .crowd_stream import CrowdStream
from .fragments import Fragment, FragmentRequest
from .jobs import ReplicaJob
from .seat import Seat
from .segment_writer import EndlessSegmentWriter, RealTimeWriter, hand_over, mark_behaviour
from .step_table import StepTable
from .stream import stream


class EndlessStreams(ABC):
    """The streams of some replicas, by the replica's row, with the steps that they have not yet handed over."""

    # Whether they must be given actions even when no more steps are wanted.
    never_waits = False

    def __init__(self, replicas: Sequence[Replica], actor: Actor) -> None:
        self.replicas, self.actor, self._table = replicas, actor, StepTable(actor.plan)
        # That of the request's weights. None until there has been a request.
        self.version: int | None = None

    def follow(self, request: FragmentRequest, version: int) -> None:
        self.actor.load(request.weights)
        self._request, self.version = request, version
        for writer in self._writers():
            writer.follow(self.actor, request)

    def hand_over(self) -> Fragment:
        return hand_over(self._writers(), self._table, self.actor, self.replicas[0].spec.replicas, is_marked=True)

    def count_in_flight(self) -> int:
        """The steps that have been begun, and whose replies can be counted on to come without more actions."""
        return sum(writer.is_in_flight for writer in self._writers())

    def has_steps(self, row: int) -> bool:
        return any(writer.slots for writer in self.writers_of(row))

    @abstractmethod
    def writers_of(self, row: int) -> Sequence[EndlessSegmentWriter]: ...

    @abstractmethod
    def job(self, row: int) -> ReplicaJob: ...

    @abstractmethod
    def act(self, rows: list[int], wanted: int) -> int:
        """Answer these rows' jobs, when about so many more steps are wanted. Returns how many it has begun."""

    def _writers(self) -> Sequence[EndlessSegmentWriter]:
        return [writer for row in range(len(self.replicas)) for writer in self.writers_of(row)]


class SoloStreams[Writer: EndlessSegmentWriter](EndlessStreams):
    """One stream in each replica."""

    def __init__(self, replicas: Sequence[Replica], actor: Actor, writer_class: type[Writer]) -> None:
        super().__init__(replicas, actor)
        self._by_row = [writer_class(replica, row, self._table) for row, replica in enumerate(replicas)]

    def writers_of(self, row: int) -> Sequence[EndlessSegmentWriter]:
        return self._by_row[row : row + 1]

    def job(self, row: int) -> ReplicaJob:
        try:
            yield from stream(self.replicas[row], self.actor, row, self._by_row[row])
        finally:
            self._by_row[row].leave()

    def act(self, rows: list[int], wanted: int) -> int:
        self.actor.act(rows)
        mark_behaviour(self._by_row, rows, self._table, self.actor, self.version or 0)
        for row in rows:
            self._by_row[row].is_in_flight = True
        return len(rows)

    def _writers(self) -> Sequence[EndlessSegmentWriter]:
        return self._by_row


class RealTimeStreams(SoloStreams[RealTimeWriter]):
    """One stream in each of some worlds that do not wait."""

    never_waits = True

    def __init__(self, replicas: Sequence[Replica], actor: Actor) -> None:
        super().__init__(replicas, actor, RealTimeWriter)

    def job(self, row: int) -> ReplicaJob:
        if not self.replicas[row].length:
            # Its first frame came while the run was still being set up, and is long out of date.
            self.replicas[row].observation = None
        return super().job(row)

    def act(self, rows: list[int], wanted: int) -> int:
        super().act(rows, wanted)
        for place, row in enumerate(rows):
            self._by_row[row].is_kept = self._by_row[row].is_in_flight = place < wanted
        return min(len(rows), wanted)


class CrowdStreams(EndlessStreams):
    """A stream for each agent of some crowds. An agent may wait for others, so no step counts as in flight."""

    def __init__(self, replicas: Sequence[Replica], actor: Actor, is_repeatable: bool) -> None:
        super().__init__(replicas, actor)
        self.crowds = [CrowdStream(replica, functools.partial(self._writer_for, is_repeatable)) for replica in replicas]

    def writers_of(self, row: int) -> Sequence[EndlessSegmentWriter]:
        return [writer for _, writer in self.crowds[row].places]

    def job(self, row: int, goes_on: Callable[[], bool] = lambda: True) -> ReplicaJob:
        return self.crowds[row].turns(goes_on)

    def act(self, rows: list[int], wanted: int = 0) -> int:
        return sum(self.crowds[row].act(self.actor, self._mark) for row in rows)

    def _mark(self, writers: list[EndlessSegmentWriter]) -> None:
        mark_behaviour(writers, range(len(writers)), self._table, self.actor, self.version or 0)

    def _writer_for(self, is_repeatable: bool, seat: Seat) -> EndlessSegmentWriter:
        writer = EndlessSegmentWriter(seat, 0, self._table, is_repeatable)
        writer.follow(self.actor, self._request)
        return writer


def streams_for(replicas: Sequence[Replica], actor: Actor, is_crowd: bool) -> EndlessStreams:
    if is_crowd:
        return CrowdStreams(replicas, actor, is_repeatable=False)
    if replicas[0].spec.recipe.period_s:
        return RealTimeStreams(replicas, actor)
    return SoloStreams(replicas, actor, EndlessSegmentWriter)
