"""Playing a crowd's evaluation episodes."""

from collections.abc import Generator, Hashable, Mapping
from typing import Any

from ..worlds.replica import Replica
from .actor import Actor
from .crowd_stream import CrowdStream
from .eval_episodes import CAREFUL_QUIET_S, EvalEpisode, ObservationCheck, Player
from .seat import Seat


class CrowdPlayer(Player):
    """A player that scores the first episode of each agent, until all that have begun are over.

    An agent's later episodes do not count: the short ones would be the first to end. Once any episode has ended, a
    newcomer counts only while fewer than `most` do, so that a steady flow of them does not go on for ever.
    """

    def __init__(self, replica: Replica, actor: Actor, max_steps: int, is_alone: bool, most: int) -> None:
        super().__init__(replica, actor, 0, max_steps, is_alone)
        self._most = most

    def act(self) -> None:
        self._stream.act(self.actor)

    def _episodes(self, seed: int, is_careful: bool) -> Generator[None, None, list[EvalEpisode]]:
        replica, incarnation = self.replica, self.replica.incarnation
        sheet = _ScoreSheet(seed, self.max_steps, self._most, ObservationCheck(self.actor.plan.observation_space))
        self._stream = stream = CrowdStream(replica, lambda seat: _Scoring(seat, sheet))

        def goes_on() -> bool:
            if is_careful:
                replica.confirm_pairing(CAREFUL_QUIET_S)
            # An agent that is left waiting for good must not keep the others playing.
            is_overdue = replica.length >= self.max_steps * max(len(stream.places), 1)
            return replica.observation is not None and not is_overdue and bool(sheet.open or not sheet.episodes)

        yield from stream.turns(goes_on)
        if replica.incarnation != incarnation:
            return []
        for seat in list(sheet.open):
            sheet.close(seat)
        return [episode for episode in sheet.episodes.values() if episode]


class _ScoreSheet:
    """The episodes that count on one seed, by agent, and the seats on which one of them is still being played."""

    def __init__(self, seed: int, max_steps: int, most: int, check: ObservationCheck) -> None:
        self._seed, self._max_steps, self._most, self._check = seed, max_steps, most, check
        self.episodes: dict[Hashable, EvalEpisode | None] = {}
        self.open: set[Seat] = set()

    def before_step(self, seat: Seat) -> None:
        self._check(seat.observation)
        has_room = len(self.open) == len(self.episodes) or len(self.episodes) < self._most
        if has_room and seat.agent not in self.episodes:
            self.episodes[seat.agent] = None
            self.open.add(seat)

    def after_step(self, seat: Seat, has_ended: bool) -> None:
        if seat in self.open and (has_ended or seat.length >= self._max_steps):
            self.close(seat)
        seat.tally.take()

    def close(self, seat: Seat) -> None:
        self.open.remove(seat)
        ended = seat.tally.take()
        self.episodes[seat.agent] = EvalEpisode(self._seed, ended or seat.tally.so_far(), endless=not ended)


class _Scoring:
    """A seat's consumer that keeps no steps."""

    noise = 0

    def __init__(self, seat: Seat, sheet: _ScoreSheet) -> None:
        self._seat, self._sheet = seat, sheet

    def prepare_step(self) -> bool:
        self._sheet.before_step(self._seat)
        return True

    def choose(self, action: Any, row: int) -> Any:
        return action

    def add_step(self, reward: float, terminated: bool, truncated: bool, info: Mapping[str, Any]) -> None:
        self._sheet.after_step(self._seat, terminated or truncated)

    def lose_step(self) -> None:
        self._sheet.open.discard(self._seat)
