"""A worker: a range of replicas, and all that the learner can ask of them. It knows nothing of Ray."""

import copy
import random
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ..envs.errors import ConnectionFault
from .actors import Actor, ActorPlan
from .batches import Batch, allocate, setter
from .replica import Fault, Plan, Replica
from .rollouts import Collector, Fragment, Request
from .scheduler import Scheduler, Times
from .simulators import Simulator
from .trials import Trial, play


class News(NamedTuple):
    """What has happened since the learner last heard."""

    faults: Sequence[Fault] = ()
    # By simulator.
    output: Mapping[str, str] = {}
    # Grows unless an env is blocking the whole worker.
    beats: int = 0
    # False while no frame has had a reward and the Env computes none.
    has_reward: bool = False
    # Where replacements of lost workers have been placed.
    moved: Mapping[int, str] = {}


class Step(NamedTuple):
    """One lock-step row of each replica."""

    observations: Batch
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    reset_infos: list[dict[str, Any]]


class Worker:
    def __init__(self, number: int, indices: range, check: Callable[[], None]) -> None:
        self.number, self.indices, self._check = number, indices, check
        self.replicas: list[Replica] = []
        self._simulators: list[Simulator] = []
        self._faults: deque[Fault] = deque()
        self._output: dict[str, str] = {}
        self._scheduler = Scheduler(False, indices.start, check)
        self._has_reward = False
        self._started = time.time()

    def start(self, plan: Plan) -> tuple[spaces.Space, spaces.Space]:
        """Launch the simulators and build the envs. Typed envs do not connect yet."""
        self._plan, recipe = plan, plan.recipe
        self._scheduler = Scheduler(bool(recipe.typed_class() or recipe.is_threaded()), self.indices.start, self._check)
        shared = self._launch(self.number, f"worker-{self.number}") if recipe.launch_per == "worker" else None
        self.replicas = [self._replica(plan, index, shared, f"replica-{index}") for index in self.indices]
        self._map(Replica.build, self.replicas)
        return self.replicas[0].env.observation_space, self.replicas[0].env.action_space

    def seed_globals(self) -> None:
        """For envs that draw from the process's own generators."""
        seed = int(np.random.SeedSequence([*self._plan.entropy, self.number]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)

    def begin(self) -> None:
        self._map(Replica.begin, self.replicas)

    def install(self, plan: ActorPlan, action_noise: Any = None) -> None:
        self._actor = Actor(plan, len(self.indices))
        self._collector = Collector(self.replicas, self._actor, action_noise)

    def collect(self, request: Request) -> tuple[Fragment, Times]:
        times = self._scheduler.run(self._collector.start(request), self._actor.act)
        fragment = self._collector.finish()
        self._has_reward = self._has_reward or bool(fragment.rewards.any())
        return fragment, times

    def evaluate(self, weights: list[np.ndarray], max_steps: int, borrow: bool, seeds: Sequence[int]) -> list[Trial]:
        """On the training replicas, whose episodes are then cut, or on others that last for this call."""
        self._actor.load(weights)
        players = self.replicas[: len(seeds)]
        kept = len(self._simulators)
        if not borrow:
            plan = self._plan._replace(proven=True)
            shared = self.replicas[0].simulator if plan.recipe.launch_per == "worker" else None
            players = [self._replica(plan, twin.index, shared, f"evaluation-{twin.index}") for twin in players]
        trials: list[Trial] = []
        try:
            jobs = {
                row: play(player, row, self._actor, seeds[row :: len(players)], max_steps, trials)
                for row, player in enumerate(players)
            }
            self._scheduler.run(jobs, self._actor.act)
        finally:
            if not borrow:
                self._map(Replica.close, players)
                self._stop_simulators(kept)
        return trials

    def film(self, weights: list[np.ndarray], max_steps: int, seed: int) -> bytes | None:
        """An MP4 of one episode, or None if the env does not render. The first replica is rebuilt for it."""
        replica = self.replicas[0]
        if "rgb_array" not in replica.env.metadata.get("render_modes", ()):
            return None
        from .video import Camera

        self._actor.load(weights)
        camera = Camera()
        replica.close()
        replica.plan = replica.plan._replace(render_mode="rgb_array")
        self._scheduler.run({0: play(replica, 0, self._actor, [seed], max_steps, [], camera.watch)}, self._actor.act)
        return camera.film()

    def reset(self, seeds: Sequence[int | None], options: Sequence[dict[str, Any]]) -> tuple[Batch, list[Any]]:
        self._scheduler.map(lambda row: self.replicas[row].begin(seeds[row], options[row]), range(len(self.replicas)))
        return self._observations(), [replica.reset_info for replica in self.replicas]

    def step(self, actions: Sequence[Any]) -> Step | ConnectionFault:
        """As SB3's DummyVecEnv of Monitors does it. A fault is returned once its replica is back."""
        rewards, dones = np.zeros(len(self.replicas), np.float32), np.zeros(len(self.replicas), bool)

        def step(row: int) -> dict[str, Any] | ConnectionFault:
            replica = self.replicas[row]
            try:
                rewards[row], terminated, truncated, info = replica.step(actions[row])
            except ConnectionFault as fault:
                replica.begin()
                return ConnectionFault(f"Replica {replica.index} lost its episode: {fault}", fault.kind)
            info = {**info, "TimeLimit.truncated": truncated and not terminated}
            if terminated or truncated:
                dones[row] = True
                elapsed = round(time.time() - self._started, 6)
                info.setdefault("episode", {"r": round(replica.total_reward, 6), "l": replica.length, "t": elapsed})
                info = copy.deepcopy({**info, "terminal_observation": replica.observation})
                replica.begin()
            return info

        infos = self._scheduler.map(step, range(len(self.replicas)))
        self._has_reward = self._has_reward or bool(rewards.any())
        fault = next((info for info in infos if isinstance(info, ConnectionFault)), None)
        return fault or Step(self._observations(), rewards, dones, infos, [each.reset_info for each in self.replicas])

    def apply(self, function: Callable[[Any], Any], indices: Sequence[int]) -> list[Any]:
        """`function(env)` for some of this worker's replicas. Its exceptions reach the caller as they are."""
        return [function(self.replicas[index - self.indices.start].env) for index in indices]

    def news(self) -> News:
        for simulator in list(self._simulators):
            self._keep_output(simulator)
        output, self._output = self._output, {}
        faults = [self._faults.popleft() for _ in range(len(self._faults))]
        self._has_reward = self._has_reward or any(
            getattr(replica.env.unwrapped, "has_reward", True) for replica in self.replicas if hasattr(replica, "env")
        )
        return News(faults, output, self._scheduler.beats, self._has_reward)

    def close(self) -> None:
        try:
            for replica in self.replicas:
                replica.close()
        finally:
            self._stop_simulators(0)

    def _map(self, method: Callable[[Replica], None], replicas: Sequence[Replica]) -> None:
        self._scheduler.map(lambda row: method(replicas[row]), range(len(replicas)))

    def _observations(self) -> Batch:
        batch = allocate(self.replicas[0].env.observation_space, len(self.replicas))
        store = setter(batch)
        for row, replica in enumerate(self.replicas):
            store(row, replica.observation)
        return batch

    def _replica(self, plan: Plan, index: int, shared: Simulator | None, name: str) -> Replica:
        return Replica(plan, index, shared or self._launch(index, name), self._report)

    def _report(self, fault: Fault) -> None:
        self._faults.append(fault)
        self._scheduler.beats += 1

    def _launch(self, index: int, name: str) -> Simulator | None:
        if not self._plan.recipe.launch:
            return None
        self._simulators.append(Simulator(self._plan.recipe.launch, index, name))
        return self._simulators[-1]

    def _keep_output(self, simulator: Simulator) -> None:
        if text := simulator.take_output():
            self._output[simulator.name] = self._output.get(simulator.name, "") + text

    def _stop_simulators(self, keep: int) -> None:
        stopping, self._simulators = self._simulators[keep:], self._simulators[:keep]
        for simulator in stopping:
            simulator.terminate()
        for simulator in stopping:
            simulator.stop()
            self._keep_output(simulator)
