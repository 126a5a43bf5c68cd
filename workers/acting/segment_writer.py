"""Keeping the steps of training streams, and making a fragment of them."""

import copy
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..batches import take
from ..worlds.replica import Replica
from ..worlds.scores import Outcome
from .actor import Actor
from .exploration import Exploration
from .fragments import BEHAVIOUR, Ending, Episode, Fragment, FragmentRequest, Segment
from .seat import Seat
from .step_table import StepTable
from .validation import refuse_bad_values


class _Opening(NamedTuple):
    """The beginning of the segment that is being written."""

    steps_before: int
    starts_episode: bool
    first_state: np.ndarray | None = None


class _EndedSegment(NamedTuple):
    """A segment, the recurrent state before it unless that is zeros, and the slot of the observation after it."""

    segment: Segment
    first_state: np.ndarray | None
    last_slot: int


class SegmentWriter:
    """A stream's consumer that keeps its steps, as segments."""

    def __init__(self, replica: Replica | Seat, row: int, table: StepTable, is_repeatable: bool = True) -> None:
        self.replica, self.row, self._table = replica, row, table
        self._exploration = Exploration(replica, is_repeatable)
        self._opening: _Opening | None = None
        self.clear()

    def clear(self) -> None:
        """Forget what has been handed over."""
        self.ended: list[_EndedSegment] = []
        # With the number of each one's last step.
        self.outcomes: list[tuple[int, Outcome]] = []
        self.slots, self.rewards, self.infos = list[int](), list[float](), list[dict[str, Any]]()

    def follow(self, actor: Actor, request: FragmentRequest) -> None:
        """Take the request's steps next."""
        self._actor, self._is_masked = actor, bool(actor.plan.mask_width)
        # Taken apart, since these are read at every step.
        self._steps, _, self._first_step, self._with_infos, self._random_chances, action_noise = request
        self._exploration.follow(action_noise)
        self._step, self._noise = 0, self._exploration.noise(actor.plan.noise, self._first_step, self._steps)

    def prepare_step(self) -> bool:
        replica = self.replica
        if not self._opening:
            self._open_segment()
        if replica.tally.outcome:
            self._take_outcome()
        self.slot = self._table.add(replica.observation)
        if self._step == self._steps and not self._goes_on():
            return False
        self.noise = self._noise[self._step]
        return True

    def choose(self, action: Any, row: int) -> Any:
        if self._random_chances:
            action = self._exploration.perturb(action, self._actor.plan.action_space, self._random_chances[self._step])
        self._table.actions[self.slot] = action
        if self._is_masked:
            self._table.masks[self.slot] = self._actor.masks[row]
        return action

    def add_step(self, reward: float, terminated: bool, truncated: bool, info: Mapping[str, Any]) -> None:
        self._step += 1
        self.slots.append(self.slot)
        self.rewards.append(reward)
        if self._with_infos:
            self.infos.append(copy.deepcopy(dict(info)) if info else {})
        if terminated or truncated:
            success = None if info.get("is_success") is None else bool(info["is_success"])
            last_slot = self._table.add(self.replica.observation)
            self._end_segment("terminated" if terminated else "truncated", last_slot, success)
            self.replica.observation = None
            self._take_outcome()

    def lose_step(self) -> None:
        if self._has_open_steps():
            self._end_segment("cut", self.slot)
        else:
            self._table.release([self.slot])
        self._opening = None
        # The same noise could repeat the very action that the outside choked on.
        self._noise = self._exploration.noise(self._actor.plan.noise, self._first_step, self._steps, afresh=True)

    def pause(self) -> None:
        """End the open segment, if there is one, before the step that is being prepared or taken."""
        if self._opening:
            self._end_segment("paused", self.slot)

    def _goes_on(self) -> bool:
        """The request's steps have been taken."""
        self.pause()
        self.finished_at = time.perf_counter()
        return False

    def _has_open_steps(self) -> bool:
        return self._opening is not None and self._opening.steps_before < len(self.slots)

    def _take_outcome(self) -> None:
        if outcome := self.replica.tally.take():
            self.outcomes.append((max(len(self.slots) - 1, 0), outcome))

    def _open_segment(self) -> None:
        replica, actor = self.replica, self._actor
        if replica.observation is None:
            assert isinstance(replica, Replica)
            replica.begin()
        state = actor.states[self.row].copy() if replica.length and actor.plan.state_width else None
        self._opening = _Opening(len(self.slots), not replica.length, state)

    def _end_segment(self, ending: Ending, last_slot: int, success: bool | None = None) -> None:
        assert self._opening
        (first, starts_episode, state), self._opening = self._opening, None
        segment = Segment(self.replica.index, len(self.slots) - first, starts_episode, ending, success)
        self.ended.append(_EndedSegment(segment, state, last_slot))


class EndlessSegmentWriter(SegmentWriter):
    """A writer whose stream goes on through one request after another, and whose steps may be taken at any moment.

    It makes no segment without steps.
    """

    def __init__(self, replica: Replica | Seat, row: int, table: StepTable, is_repeatable: bool = False) -> None:
        self._followed: tuple[Actor, int] | None = None
        self.is_in_flight = False
        super().__init__(replica, row, table, is_repeatable)

    def follow(self, actor: Actor, request: FragmentRequest) -> None:
        if self._followed != (actor, request.steps):
            self._followed = actor, request.steps
            super().follow(actor, request)
        else:
            self._with_infos, self._random_chances = request.with_infos, request.random_chances
            self._first_step = request.first_step
            self._exploration.follow(request.action_noise)

    def add_step(self, reward: float, terminated: bool, truncated: bool, info: Mapping[str, Any]) -> None:
        self.is_in_flight = False
        SegmentWriter.add_step(self, reward, terminated, truncated, info)

    def lose_step(self) -> None:
        self.is_in_flight = False
        super().lose_step()

    def pause(self) -> None:
        """The stream goes on in a new segment."""
        if self._has_open_steps():
            self._end_segment("paused", self._table.add(take(self._table.observations, self.slot)))
            self._opening = _Opening(0, starts_episode=False)
        elif self._opening:
            self._opening = _Opening(0, self._opening.starts_episode)

    def leave(self) -> None:
        """The stream's job has ended. Its replica may be put to other use before the next one starts."""
        if self._has_open_steps():
            self._end_segment("paused", self.slot)
        elif self._opening:
            self._table.release([self.slot])
        self._opening, self.is_in_flight = None, False

    def _goes_on(self) -> bool:
        self._step, self._noise = 0, self._exploration.noise(self._actor.plan.noise, self._first_step, self._steps)
        return True


class RealTimeWriter(EndlessSegmentWriter):
    """An endless writer whose stream acts on when no more steps are wanted. Those leave a gap, as a fault does."""

    # Of the step that is being taken.
    is_kept = True
    _follows_gap = False

    def add_step(self, reward: float, terminated: bool, truncated: bool, info: Mapping[str, Any]) -> None:
        self._follows_gap = not self.is_kept
        if self.is_kept:
            super().add_step(reward, terminated, truncated, info)
            return
        self.lose_step()
        if terminated or truncated:
            self.replica.observation = None
            self._take_outcome()

    def _open_segment(self) -> None:
        super()._open_segment()
        if self._follows_gap:
            self._opening = _Opening(len(self.slots), starts_episode=True)


def mark_behaviour(
    writers: Sequence[SegmentWriter], rows: Iterable[int], table: StepTable, actor: Actor, version: int
) -> None:
    """Note what the actor has just given these rows beside their actions."""
    behaviour, log_prob, value = table.behaviour, actor.log_probs.item, actor.values.item
    for row in rows:
        behaviour[writers[row].slot] = version, log_prob(row), value(row)


def hand_over(
    writers: Sequence[SegmentWriter], table: StepTable, actor: Actor, replicas: int, is_marked: bool = False
) -> Fragment:
    """All the steps so far, with their behaviour if each `is_marked`. The writers and the table then lack them."""
    ended, episodes, slots, rewards, infos = [], [], [], [], []
    for writer in writers:
        writer.pause()
        if not writer.slots:
            # An outcome that only a reset has shown waits for a step to go with.
            continue
        ended += writer.ended
        episodes += (
            Episode(len(slots) + step, writer.replica.index % replicas, outcome) for step, outcome in writer.outcomes
        )
        slots += writer.slots
        rewards += writer.rewards
        infos += writer.infos
        writer.clear()
    first_states = np.zeros((len(ended), actor.plan.state_width), np.float32)
    for at, end in enumerate(ended if actor.plan.state_width else ()):
        if end.first_state is not None:
            first_states[at] = end.first_state
    steps, lasts = np.array(slots, np.intp), [end.last_slot for end in ended]
    fragment = Fragment(
        segments=[end.segment for end in ended],
        episodes=episodes,
        observations=take(table.observations, steps),
        masks=table.masks[steps],
        actions=table.actions[steps],
        rewards=np.array(rewards, np.float32),
        infos=infos,
        first_states=first_states,
        last_observations=take(table.observations, np.array(lasts, np.intp)),
        behaviour=np.array([table.behaviour[slot] for slot in slots], BEHAVIOUR) if is_marked else None,
    )
    table.release(slots + lasts)
    refuse_bad_values(fragment, actor.plan.observation_space, replicas)
    return fragment
