"""Collecting a fragment from a worker's replicas, each at its own pace."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...envs.errors import ProtocolError
from ..batches import allocate, each, setter, take
from ..worlds.replica import Replica
from .actor import Actor, Weights
from .exploration import Exploration
from .fragments import Ending, Episode, Fragment, Segment
from .scheduler import Scheduler, TimeSpent
from .stream import stream
from .validation import bad_observation


class FragmentRequest(NamedTuple):
    """What the learner asks of every stream."""

    steps: int
    weights: Weights
    # How many steps of the same rollout came before.
    first_step: int = 0
    with_infos: bool = False
    # Off-policy: for each step, the chance of a uniformly random action, which is 1 during warm-up.
    random_chances: Sequence[float] | None = None
    # Off-policy: the learner's ActionNoise, pickled.
    action_noise: bytes | None = None


class Collector:
    """The maker of a worker's fragments, with one stream for each replica."""

    def __init__(self, replicas: Sequence[Replica], scheduler: Scheduler) -> None:
        self._replicas, self._scheduler = replicas, scheduler
        self._explorations = [Exploration(replica) for replica in replicas]

    def collect(self, actor: Actor, request: FragmentRequest) -> tuple[Fragment, TimeSpent]:
        actor.load(request.weights)
        plan, rows = actor.plan, request.steps * len(self._replicas)
        steps = _Steps(
            allocate(plan.observation_space, rows),
            np.zeros((rows, plan.mask_width), bool),
            allocate(plan.action_space, rows),
            np.zeros(rows, np.float32),
        )
        writers, jobs = [], {}
        for row, (replica, exploration) in enumerate(zip(self._replicas, self._explorations, strict=True)):
            writers.append(_SegmentWriter(replica, actor, row, request, exploration, steps))
            jobs[row] = stream(replica, actor, row, writers[-1])
        times = self._scheduler.run(jobs, actor.act)

        ended = [end for writer in writers for end in writer.ended]
        first_states = np.zeros((len(ended), plan.state_width), np.float32)
        last_observations = allocate(plan.observation_space, len(ended))
        set_last = setter(last_observations)
        for at, (_, state, observation) in enumerate(ended):
            set_last(at, observation)
            if state is not None:
                first_states[at] = state
        fragment = Fragment(
            [segment for segment, _, _ in ended],
            [episode for writer in writers for episode in writer.episodes],
            *steps,
            [info for writer in writers for info in writer.infos],
            first_states,
            last_observations,
        )
        self._refuse_bad_values(fragment, plan.observation_space, request.steps)
        return fragment, times

    def _refuse_bad_values(self, fragment: Fragment, space: Any, steps: int) -> None:
        """Once per fragment, since a check at each step would cost more than a cheap env does."""
        first = self._replicas[0].index
        if not np.isfinite(fragment.rewards).all():
            row = np.flatnonzero(~np.isfinite(fragment.rewards))[0]
            raise ProtocolError(f"Replica {first + row // steps}: a reward is not finite.")
        if found := bad_observation(fragment.observations, space):
            raise ProtocolError(f"Replica {first + found.row // steps}: {found.problem}")
        if found := bad_observation(fragment.last_observations, space):
            raise ProtocolError(f"Replica {fragment.segments[found.row].stream}: {found.problem}")


class _Steps(NamedTuple):
    """The arrays that all of a fragment's streams write into, each in a stretch of its own."""

    observations: Any
    masks: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray


class _SegmentWriter:
    """A stream's consumer that keeps its steps, as segments."""

    def __init__(
        self,
        replica: Replica,
        actor: Actor,
        row: int,
        request: FragmentRequest,
        exploration: Exploration,
        steps: _Steps,
    ) -> None:
        # Each segment, with the state before it unless that is zeros, and the observation after it.
        self.ended: list[tuple[Segment, np.ndarray | None, Any]] = []
        self.episodes: list[Episode] = []
        self.infos: list[dict[str, Any]] = []
        self._replica, self._actor, self._row, self._request = replica, actor, row, request
        self._exploration, self._steps, self._set_observation = exploration, steps, setter(steps.observations)
        self._step, self._offset = 0, row * request.steps
        # The step at which the open segment began, whether it started an episode, and the state before it.
        self._opening: tuple[int, bool, np.ndarray | None] | None = None
        exploration.follow(request.action_noise)
        self._noise = exploration.noise(actor.plan.noise, request.first_step, request.steps)

    def prepare_step(self) -> bool:
        replica, step = self._replica, self._step
        if replica.observation is None:
            replica.begin()
        if replica.tally.outcome:
            self.episodes.append(Episode(step - 1, replica.index, replica.tally.outcome))
            replica.tally.outcome = None
        if not self._opening:
            has_state = replica.length and self._actor.plan.state_width
            self._opening = step, not replica.length, self._actor.states[self._row].copy() if has_state else None
        if step == self._request.steps:
            self._end_segment("paused", replica.observation)
            return False
        self._set_observation(self._offset + step, replica.observation)
        self._actor.noise[self._row] = self._noise[step]
        return True

    def choose(self, action: Any) -> Any:
        plan, at, chances = self._actor.plan, self._offset + self._step, self._request.random_chances
        if chances:
            action = self._exploration.perturb(action, plan.action_space, chances[self._step])
        if plan.mask_width:
            self._steps.masks[at] = self._actor.masks[self._row]
        self._steps.actions[at] = action
        return action

    def add_step(self, reward: Any, terminated: bool, truncated: bool, info: dict[str, Any]) -> None:
        self._steps.rewards[self._offset + self._step] = reward
        self._step += 1
        if self._request.with_infos:
            self.infos.append(copy.deepcopy(info) if info else {})
        if terminated or truncated:
            success = None if info.get("is_success") is None else bool(info["is_success"])
            self._end_segment("terminated" if terminated else "truncated", self._replica.observation, success)
            self._replica.observation = None

    def lose_step(self) -> None:
        if self._opening and self._opening[0] < self._step:
            self._end_segment("cut", take(self._steps.observations, self._offset + self._step))
        self._opening, request = None, self._request
        # The same noise could repeat the very action that the outside choked on.
        self._noise = self._exploration.noise(self._actor.plan.noise, request.first_step, request.steps, afresh=True)

    def _end_segment(self, ending: Ending, observation: Any, success: bool | None = None) -> None:
        assert self._opening
        (first, starts_episode, state), self._opening = self._opening, None
        segment = Segment(self._replica.index, self._step - first, starts_episode, ending, success)
        # Copied, because an env may reuse its array.
        self.ended.append((segment, state, each(np.array, observation)))
