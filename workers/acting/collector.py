"""Collecting a fragment: the same number of real steps from every replica, each at its own pace."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ...envs.errors import ConnectionFault, ProtocolError
from ..batches import Batch, allocate, each, join, setter, take
from ..worlds.replica import Replica
from ..worlds.scores import Outcome
from .actor import Actor, Weights
from .exploration import ReplicaNoises
from .scheduler import Job
from .validation import bad_observation

_BY_STEP = ("observations", "actions", "rewards", "terminated", "truncated")


class Episode(NamedTuple):
    """One of the env's own that ended by itself, at row `step` of its fragment. One that a fault cut is not one."""

    step: int
    replica: int
    outcome: Outcome


class Completion(NamedTuple):
    """The end of an episode as the algorithm sees it, outside the wrappers. A fault's cut is not one."""

    step: int
    replica: int
    success: bool | None


@dataclass
class Fragment:
    """Arrays are [step, replica]. `observations` has one more step, and after an ending it holds the new episode's."""

    observations: Batch
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    # Out of time or cut by a fault, and not terminated.
    truncated: np.ndarray
    # Whether each replica's first observation starts an episode.
    starts: np.ndarray
    # The (step, replica) of each ending, and in the same order, its last real observation.
    endings: list[tuple[int, int]] = field(default_factory=list)
    last_observations: Batch = None
    episodes: list[Episode] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)
    # For each replica, the infos of its steps. Only if they were asked for.
    infos: list[list[dict[str, Any]]] = field(default_factory=list)

    @staticmethod
    def merge(parts: Sequence["Fragment"]) -> "Fragment":
        """Side by side, with episodes in the order in which a lock-step VecEnv would have seen them end."""
        return Fragment(
            *(join([getattr(part, name) for part in parts], axis=1) for name in _BY_STEP),
            starts=join([part.starts for part in parts]),
            endings=[ending for part in parts for ending in part.endings],
            last_observations=join([part.last_observations for part in parts]),
            episodes=sorted(episode for part in parts for episode in part.episodes),
            completions=sorted(completion for part in parts for completion in part.completions),
            infos=[infos for part in parts for infos in part.infos],
        )

    def cut_before(self, later: "Fragment") -> np.ndarray:
        """The replicas whose episode a fault has cut between this fragment and the next."""
        return np.flatnonzero(later.starts & ~(self.terminated[-1] | self.truncated[-1]))

    def then(self, later: "Fragment") -> "Fragment":
        """This fragment and the one that was collected next, as one."""
        steps, cut = len(self.rewards), self.cut_before(later)
        self.truncated[-1, cut] = True
        observations = join([take(self.observations, slice(steps)), later.observations])
        arrays = (join([getattr(self, name), getattr(later, name)]) for name in _BY_STEP[1:])
        return Fragment(
            observations,
            *arrays,
            starts=self.starts,
            endings=[
                *self.endings,
                *((steps - 1, replica) for replica in cut.tolist()),
                *((steps + step, replica) for step, replica in later.endings),
            ],
            last_observations=join(
                [self.last_observations, take(self.observations, (-1, cut)), later.last_observations]
            ),
            episodes=self.episodes + [each._replace(step=steps + each.step) for each in later.episodes],
            completions=self.completions + [each._replace(step=steps + each.step) for each in later.completions],
            infos=[ours + theirs for ours, theirs in zip(self.infos, later.infos, strict=True)],
        )

    def ending_index(self) -> tuple[np.ndarray, np.ndarray]:
        steps, replicas = np.array(self.endings, np.intp).reshape(-1, 2).T
        return steps, replicas


@dataclass
class Request:
    steps: int
    weights: Weights
    with_infos: bool = False
    # Off-policy: for each step, the chance of a uniformly random action, which is 1 during warm-up.
    random_chances: Sequence[float] | None = None
    # Off-policy: the learner's ActionNoise, pickled.
    action_noise: bytes | None = None


class Collector:
    """Fills one fragment after another from a worker's replicas."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.replicas = replicas
        self._action_noises = ReplicaNoises([replica.index for replica in replicas])

    def start(self, actor: Actor, request: Request) -> dict[int, Job]:
        self.actor, plan, shape = actor, actor.plan, (request.steps, len(self.replicas))
        actor.load(request.weights)
        self._action_noises.follow(request.action_noise)
        self._fragment = Fragment(
            allocate(plan.observation_space, request.steps + 1, len(self.replicas)),
            allocate(plan.action_space, *shape),
            np.zeros(shape, np.float32),
            np.zeros(shape, bool),
            np.zeros(shape, bool),
            np.zeros(len(self.replicas), bool),
            infos=[[] for _ in self.replicas if request.with_infos],
        )
        self._last_observations: dict[tuple[int, int], Any] = {}
        return {row: self._collect(row, request) for row in range(len(self.replicas))}

    def finish(self) -> Fragment:
        fragment = self._fragment
        fragment.endings = sorted(self._last_observations)
        fragment.last_observations = allocate(self.actor.plan.observation_space, len(fragment.endings))
        store = setter(fragment.last_observations)
        for at, ending in enumerate(fragment.endings):
            store(at, self._last_observations[ending])
        self._refuse_bad_values(fragment)
        return fragment

    def _collect(self, row: int, request: Request) -> Job:
        replica, actor, fragment, steps = self.replicas[row], self.actor, self._fragment, request.steps
        observations, actions, rewards = (
            take(part, (slice(None), row)) for part in (fragment.observations, fragment.actions, fragment.rewards)
        )
        store, show, for_env, tally = setter(observations), setter(actor.observations), actor.for_env, replica.tally
        infos = fragment.infos[row] if request.with_infos else None
        hold = actor.plan.noise.hold or steps
        noise = self._draw_noise(replica, -(-steps // hold))
        step = 0
        while True:
            if replica.observation is None:
                replica.begin()
            if tally.outcome:
                fragment.episodes.append(Episode(step - 1, replica.index, tally.outcome))
                tally.outcome = None
            if not step:
                fragment.starts[row] = not replica.length
            store(step, replica.observation)
            if step == steps:
                return
            show(row, replica.observation)
            actor.noise[row] = noise[step // hold]
            yield
            action = actor.actions[row]
            if request.random_chances:
                action = self._explore(row, action, request.random_chances[step])
            actions[step] = action
            try:
                rewards[step], terminated, truncated, info = replica.step(for_env(action))
            except ConnectionFault:
                # This step never happened. The one before it, if in the same episode, is now that episode's last.
                if step and replica.length:
                    fragment.truncated[step - 1, row] = True
                    self._last_observations[step - 1, replica.index] = each(np.array, take(observations, step))
                # The same noise could repeat the very action that the outside choked on.
                noise = self._draw_noise(replica, len(noise))
                continue
            if infos is not None:
                infos.append(copy.deepcopy(info) if info else {})
            if terminated or truncated:
                (fragment.terminated if terminated else fragment.truncated)[step, row] = True
                # Copied, because an env may reuse its array for the reset.
                self._last_observations[step, replica.index] = each(np.array, replica.observation)
                success = None if info.get("is_success") is None else bool(info["is_success"])
                fragment.completions.append(Completion(step, replica.index, success))
                replica.observation = None
            step += 1

    def _draw_noise(self, replica: Replica, draws: int) -> np.ndarray:
        noise = self.actor.plan.noise
        return getattr(replica.rng, noise.distribution)(size=(draws, *noise.shape)).astype(np.float32)

    def _explore(self, row: int, action: Any, random_chance: float) -> Any:
        replica, space = self.replicas[row], self.actor.plan.action_space
        action_noise = self._action_noises.copies[row]
        if random_chance and replica.rng.random() < random_chance:
            action = (
                replica.rng.integers(space.n)
                if isinstance(space, spaces.Discrete)
                else replica.rng.uniform(-1, 1, space.shape)
            )
        if action_noise:
            if not replica.length:
                action_noise.reset()
            # SB3's noise classes draw from NumPy's global generator.
            shared: Any = np.random
            theirs = shared.get_bit_generator()
            shared.set_bit_generator(replica.rng.bit_generator)
            action = np.clip(action + action_noise(), -1, 1)
            shared.set_bit_generator(theirs)
        return space.dtype.type(action)  # pyright: ignore[reportOptionalMemberAccess]

    def _refuse_bad_values(self, fragment: Fragment) -> None:
        """Once per fragment, since a check at each step would cost more than a cheap env does."""
        first, space = self.replicas[0].index, self.actor.plan.observation_space
        if not np.isfinite(fragment.rewards).all():
            raise ProtocolError(
                f"Replica {first + np.argwhere(~np.isfinite(fragment.rewards))[0, 1]}: a reward is not finite."
            )
        if found := bad_observation(fragment.observations, space, leading=2):
            raise ProtocolError(f"Replica {first + found[0][1]}: {found[1]}")
        if fragment.endings and (found := bad_observation(fragment.last_observations, space, leading=1)):
            raise ProtocolError(f"Replica {fragment.endings[found[0][0]][1]}: {found[1]}")
