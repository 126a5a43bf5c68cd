"""Collecting a fragment from a worker's replicas, each at its own pace."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...envs.errors import ProtocolError
from ..batches import Batch, allocate, each, setter, take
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
        plan, writers, jobs = actor.plan, [], {}
        # Each stream has a stretch of these to itself.
        observations, actions = (
            allocate(space, request.steps * len(self._replicas))
            for space in (plan.observation_space, plan.action_space)
        )
        for row, (replica, exploration) in enumerate(zip(self._replicas, self._explorations, strict=True)):
            stretch = take((observations, actions), slice(row * request.steps, (row + 1) * request.steps))
            writers.append(_SegmentWriter(replica, actor, row, request, exploration, *stretch))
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
        masks = [mask for writer in writers for mask in writer.masks]
        fragment = Fragment(
            segments=[segment for segment, _, _ in ended],
            episodes=[episode for writer in writers for episode in writer.episodes],
            observations=observations,
            masks=np.array(masks, bool).reshape(len(actions), plan.mask_width),
            actions=actions,
            rewards=np.array([reward for writer in writers for reward in writer.rewards], np.float32),
            infos=[info for writer in writers for info in writer.infos],
            first_states=first_states,
            last_observations=last_observations,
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


class _SegmentWriter:
    """A stream's consumer that keeps its steps, as segments. It fills `observations` and `actions`."""

    def __init__(
        self,
        replica: Replica,
        actor: Actor,
        row: int,
        request: FragmentRequest,
        exploration: Exploration,
        observations: Batch,
        actions: np.ndarray,
    ) -> None:
        # Each segment, with the state before it unless that is zeros, and the observation after it.
        self.ended: list[tuple[Segment, np.ndarray | None, Any]] = []
        self.episodes: list[Episode] = []
        self.rewards, self.masks, self.infos = list[float](), list[np.ndarray](), list[dict[str, Any]]()
        self._replica, self._actor, self._row, self._exploration = replica, actor, row, exploration
        self._observations, self._set_observation, self._actions = observations, setter(observations), actions
        # Taken apart, since these are read at every step.
        self._steps, _, self._first_step, self._with_infos, self._random_chances, action_noise = request
        self._step, self._is_masked = 0, bool(actor.plan.mask_width)
        # The step at which the open segment began, whether it started an episode, and the state before it.
        self._opening: tuple[int, bool, np.ndarray | None] | None = None
        exploration.follow(action_noise)
        self._noise = exploration.noise(actor.plan.noise, self._first_step, self._steps)

    def prepare_step(self) -> bool:
        replica, step = self._replica, self._step
        if not self._opening:
            self._open_segment()
        if replica.tally.outcome:
            self.episodes.append(Episode(step - 1, replica.index, replica.tally.outcome))
            replica.tally.outcome = None
        if step == self._steps:
            self._end_segment("paused", replica.observation)
            return False
        self._set_observation(step, replica.observation)
        self._actor.noise[self._row] = self._noise[step]
        return True

    def choose(self, action: Any) -> Any:
        if self._random_chances:
            action = self._exploration.perturb(action, self._actor.plan.action_space, self._random_chances[self._step])
        self._actions[self._step] = action
        return action

    def add_step(self, reward: float, terminated: bool, truncated: bool, info: dict[str, Any]) -> None:
        self._step += 1
        self.rewards.append(reward)
        if self._is_masked:
            self.masks.append(self._actor.masks[self._row].copy())
        if self._with_infos:
            self.infos.append(copy.deepcopy(info) if info else {})
        if terminated or truncated:
            success = None if info.get("is_success") is None else bool(info["is_success"])
            self._end_segment("terminated" if terminated else "truncated", self._replica.observation, success)
            self._replica.observation = None

    def lose_step(self) -> None:
        if self._opening and self._opening[0] < self._step:
            self._end_segment("cut", take(self._observations, self._step))
        self._opening = None
        # The same noise could repeat the very action that the outside choked on.
        self._noise = self._exploration.noise(self._actor.plan.noise, self._first_step, self._steps, afresh=True)

    def _open_segment(self) -> None:
        replica, actor = self._replica, self._actor
        if replica.observation is None:
            replica.begin()
        state = actor.states[self._row].copy() if replica.length and actor.plan.state_width else None
        self._opening = self._step, not replica.length, state

    def _end_segment(self, ending: Ending, observation: Any, success: bool | None = None) -> None:
        assert self._opening
        (first, starts_episode, state), self._opening = self._opening, None
        segment = Segment(self._replica.index, self._step - first, starts_episode, ending, success)
        # Copied, because an env may reuse its array.
        self.ended.append((segment, state, each(np.array, observation)))
