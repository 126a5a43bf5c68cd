"""The loop in which a policy acts in a world with many agents."""

import heapq
from collections.abc import Callable, Hashable
from typing import Any

from ...envs.crowds.crowd import Entry
from ...envs.errors import ConnectionFault
from ..worlds.replica import Replica
from ..worlds.scores import Outcome
from .actor import Actor
from .jobs import ReplicaJob
from .seat import Seat
from .stream import StreamConsumer


class CrowdStream[Consumer: StreamConsumer]:
    """The streams of a crowd's agents. Each has a seat and a consumer, and they last from one job to the next.

    A waiting agent's step stays open until its entry comes. The agents use the actor's first block of rows in turn, and
    only within `act`, so what they are given does not depend on any other world.
    """

    def __init__(self, replica: Replica, consumer_for: Callable[[Seat], Consumer]) -> None:
        self.replica, self._consumer_for = replica, consumer_for
        self.places: list[tuple[Seat, Consumer]] = []
        # The steps that have been answered so far.
        self.steps = 0
        self._vacant: list[int] = []
        self._playing: dict[Hashable, tuple[Seat, Consumer]] = {}
        self._asked: list[tuple[Seat, Consumer]] = []
        self._actions: dict[Hashable, Any] = {}
        self._entries: list[Entry] | None = None

    def turns(self, goes_on: Callable[[], bool]) -> ReplicaJob:
        """It yields whenever the world needs a call of `act`."""
        replica = self.replica
        while goes_on():
            if replica.observation is None or replica.observation is not self._entries:
                self._start_over()
            yield
            try:
                _, terminated, truncated, _ = replica.step(self._actions)
            except ConnectionFault:
                self._leave()
                continue
            self._take_entries()
            if terminated or truncated:
                self._leave()
                replica.observation = None

    def act(self, actor: Actor, on_block: Callable[[list[Consumer]], None] | None = None) -> int:
        """Choose an action for each agent that needs one, and return their number."""
        size, has_state, noise, chosen = actor.plan.block, actor.plan.state_width, actor.noise, actor.actions
        show, for_env = actor.show, actor.for_env
        self._actions = actions = {}
        for start in range(0, len(self._asked), size):
            block = self._asked[start : start + size]
            for row, (seat, consumer) in enumerate(block):
                if has_state:
                    actor.states[row] = seat.state
                show(row, seat.observation, seat.mask, not seat.length)
                noise[row] = consumer.noise
            actor.act(range(len(block)))
            for row, (seat, consumer) in enumerate(block):
                actions[seat.agent] = for_env(consumer.choose(chosen[row], row))
                if has_state:
                    seat.state = actor.states[row].copy()
            if on_block:
                on_block([consumer for _, consumer in block])
        return len(actions)

    def _start_over(self) -> None:
        """The world's episode is over, or somebody else has used the replica."""
        self._leave()
        replica = self.replica
        if replica.observation is not None and replica.length:
            replica.abandon()
        if replica.observation is None:
            replica.begin()
        self._take_entries()

    def _take_entries(self) -> None:
        entries: list[Entry] = self.replica.observation
        playing, is_masked = self._playing, self.replica.spec.is_masked
        self._entries, self._asked = entries, []
        for entry in entries:
            agent, observation, reward, terminated, truncated, info, _ = entry
            if place := playing.get(agent):
                seat, consumer = place
                seat.observation = observation
                seat.length += 1
                seat.tally.add(reward, terminated or truncated)
                self.steps += 1
                if terminated or truncated:
                    seat.tally.outcome = _outcome(entry, seat.tally.outcome)
                    consumer.add_step(reward, terminated, truncated, info)
                    heapq.heappush(self._vacant, playing.pop(agent)[0].number)
                    continue
                consumer.add_step(reward, terminated, truncated, info)
            else:
                seat, consumer = place = playing[agent] = self._vacant_place()
                seat.agent, seat.observation, seat.length = agent, observation, 0
            if is_masked:
                seat.mask = self.replica.ready().fit_mask(info.get("action_mask"), observation)
            consumer.prepare_step()
            self._asked.append(place)

    def _vacant_place(self) -> tuple[Seat, Consumer]:
        if self._vacant:
            return self.places[heapq.heappop(self._vacant)]
        seat = Seat(self.replica, len(self.places))
        self.places.append((seat, self._consumer_for(seat)))
        return self.places[-1]

    def _leave(self) -> None:
        """Cut every agent's episode at its last real step."""
        for seat, consumer in self._playing.values():
            consumer.lose_step()
            seat.tally.discard()
        self._playing.clear()
        self._vacant, self._asked, self._entries = list(range(len(self.places))), [], None


def _outcome(entry: Entry, seen: Outcome | None) -> Outcome | None:
    """That of an episode which has ended with this entry. `seen` has its totals as they came out of any wrappers."""
    assert seen
    if not (own := entry.totals):
        return seen._replace(agent=str(entry.agent))
    return Outcome(own.reward, own.length, seen.reward, own.has_paid, str(entry.agent)) if own.is_scored else None
