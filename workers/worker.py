"""A worker: a range of replicas, and all that the learner can ask of them. It knows nothing of Ray."""

import asyncio
import contextlib
import functools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from ..envs.adapters.real_time import Beat
from ..envs.connections.door import Door
from ..envs.errors import ConnectionFault, GymwireError
from ..envs.loop import wait
from ..envs.portal import with_portal
from .acting.actor import Actor, ActorPlan, Weights
from .acting.background import BackgroundCalls
from .acting.collector import Collected, Collector, collect_quota
from .acting.endless_streams import CrowdStreams, EndlessStreams, streams_for
from .acting.eval_episodes import EvalEpisode, Player
from .acting.evaluator import EvalTerms, Evaluator
from .acting.fragments import FragmentRequest
from .acting.free_collector import Delivery, FreeCollector, Order
from .acting.jobs import CHECK_EVERY_S, Supervisor
from .acting.probe import Probe
from .acting.scheduler import Scheduler
from .batches import Batch
from .worlds.calls import CallJournal, EnvCall
from .worlds.isolation import Move, MoveResult, WorldVerdict, judge
from .worlds.launcher import Launcher
from .worlds.lock_step import VectorStep, observations_of, step_together
from .worlds.process_settings import ProcessSettings
from .worlds.replica import Fault, Replica
from .worlds.simulators import Simulator
from .worlds.spec import ReplicaSpec
from .worlds.stack import noting_connects

# How long closing waits for a call in the background to let go of its envs.
CANCEL_S = 2
LOOK_S = 0.05

# Each has an actor of its own.
Role = Literal["training", "evaluation"]
# A method of `Worker`, such as `Worker.collect`.
WorkerMethod = Callable[..., Any]


class WorkerStatus(NamedTuple):
    """A worker's report of what has happened since the learner last heard."""

    faults: Sequence[Fault] = ()
    # By simulator.
    output: Mapping[str, str] = {}
    # Grows unless an env is blocking the whole worker.
    beats: int = 0
    # False while no frame has had a reward and the Env computes none.
    has_reward: bool = False
    # Where replacements of lost workers have been placed.
    moved: Mapping[int, str] = {}
    # Whether an Env's `legal_actions` has been seen to depend on its episode so far.
    has_stateful_mask: bool = False
    # How punctual the requests to real-time worlds have been.
    timings: Sequence[Beat] = ()


class EnvFacts(NamedTuple):
    """What only a built env shows."""

    observation_space: spaces.Space
    action_space: spaces.Space
    # Also where `env.id` names a function that returns a typed Env's adapter.
    is_typed: bool
    is_crowd: bool
    # The messages that the outside has published, if it does.
    published: Any


class Worker:
    """A range of replicas, with their actors and simulators. Each public method is a call that the pool can make."""

    def __init__(self, number: int, indices: range, check: Callable[[], None]) -> None:
        self.number, self.indices, self._check = number, indices, check
        self.replicas: list[Replica] = []
        self._launcher = Launcher(self._report)
        self._door: Door | None = None
        self._faults, self._timings = deque[Fault](), deque[Beat]()
        self._supervisor = Supervisor(indices.start, self._supervise)
        self._scheduler = Scheduler(False, self._supervisor)
        self._collector: Collector | None = None
        self._free: FreeCollector | None = None
        self._streams: EndlessStreams | None = None
        self._background = BackgroundCalls()
        self._is_closing = False
        self._has_reward = False
        self._actors: dict[Role, Actor] = {}
        self._is_connected: bool | None = None
        self._process_settings = ProcessSettings()

    def start(self, spec: ReplicaSpec, journals: Sequence[CallJournal] = ()) -> EnvFacts:
        """Launch the simulators and build the envs.

        Typed envs do not connect yet, unless they have calls to repeat, or the first has to learn their messages.
        """
        self._spec, recipe = spec, spec.recipe
        self._scheduler = Scheduler(bool(recipe.typed_class() or recipe.is_threaded()), self._supervisor)
        if recipe.has_one_door() and not recipe.has_ticket():
            self._door = recipe.open_door()
        is_shared = recipe.launch_per == "worker"
        shared = self._launcher.launch(recipe, self.number, f"worker-{self.number}") if is_shared else None
        self.replicas = [self._replica(spec, index, shared, f"replica-{index}") for index in self.indices]
        for replica, journal in zip(self.replicas, journals, strict=False):
            replica.journal = journal
        self._evaluator = Evaluator(self.replicas, self._scheduler, self._guest_of, self._lending)
        self._map(Replica.ready, self.replicas[:1] if recipe.lacks_messages() else self.replicas)
        stack = self.replicas[0].ready()
        published, self._is_crowd = stack.typed and stack.typed.env.published, stack.is_crowd
        if recipe.lacks_messages():
            self._spec = spec._replace(recipe=recipe.with_published(published))
            for replica in self.replicas:
                replica.spec = self._spec
            self._map(Replica.ready, self.replicas)
        return EnvFacts(
            stack.env.observation_space, stack.env.action_space, bool(stack.typed), stack.is_crowd, published
        )

    def seed_globals(self) -> None:
        """For envs that draw from the process's own generators."""
        seed = int(np.random.SeedSequence([*self._spec.entropy, self.number]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)

    def begin(self) -> None:
        self._map(Replica.begin, self.replicas)

    def look_for_client(self) -> bool:
        """Where clients come as they like. Whether a replica has one within a moment. The others go on looking."""

        def look() -> None:
            for replica in self.replicas:
                replica.begin_early()
            wait(asyncio.sleep(LOOK_S))

        self._supervise()
        self._scheduler.among_jobs(look)
        return bool(self._begun())

    def observe(self) -> Batch | None:
        """What each agent's next action answers. None if no replica has a client."""
        self._pause(self.indices)
        if not self._spec.recipe.has_one_door():
            self._map(Replica.begin, [replica for replica in self.replicas if replica.observation is None])
        return observations_of(begun) if (begun := self._begun()) else None

    def count_agents(self) -> int:
        """In the first replica's first frame."""
        return len(self._begun()[0].observations())

    def install(self, role: Role, plan: ActorPlan) -> None:
        old, new = self._actors.get(role), Actor(plan, len(self.indices))
        if role == "training":
            self._pause(self.indices)
        if old and old.states.shape == new.states.shape:
            # The episodes go on.
            new.states[:] = old.states
        self._actors[role] = new
        if role == "training" and (collector := self._collector or self._streams):
            collector.actor = new

    def agrees(self, role: Role, weights: Weights, probe: Probe) -> bool:
        if self._free:
            return self._scheduler.among_jobs(self._actors[role].agrees, weights, probe)
        return self._actors[role].agrees(weights, probe)

    def collect(self, request: FragmentRequest) -> Collected:
        self._collector = self._collector or Collector(self.replicas, self._scheduler, self._actors["training"])
        collected = self._collector.collect(request)
        self._has_reward = self._has_reward or bool(collected.fragment.rewards.any())
        return collected

    def collect_quota(self, request: FragmentRequest, version: int, quota: int) -> Collected:
        """The same from crowds. `version` marks the steps that the request's weights choose."""
        self._streams = self._streams or CrowdStreams(self.replicas, self._actors["training"], is_repeatable=True)
        assert isinstance(self._streams, CrowdStreams)
        self._streams.follow(request, version)
        collected = collect_quota(self._streams, self._scheduler, quota)
        self._has_reward = self._has_reward or bool(collected.fragment.rewards.any())
        return collected

    def trade(self, order: Order, allowance: int) -> Delivery:
        """Collecting with `pace=free`, which goes on after the call."""
        self._launcher.revive(has_begun=True)
        delivery = self._scheduler.among_jobs(self._free_collector().trade, order, allowance)
        self._has_reward = self._has_reward or bool(delivery.fragment.rewards.any())
        return delivery

    def work_until(self, is_called: Callable[[], bool]) -> None:
        """For the worker's host to call between two calls."""
        if self._free:
            self._free.work_until(is_called)

    def end_streams(self) -> None:
        """With `pace=free`, once training is over."""
        if self._free:
            self._scheduler.among_jobs(self._free.end, True)

    def confirm_pairing(self) -> None:
        if self._free:
            self._free.confirm_pairing()
        else:
            self._map(Replica.confirm_pairing, self.replicas)

    def evaluate(self, weights: Weights, terms: EvalTerms, seeds: Mapping[int, Sequence[int]]) -> list[EvalEpisode]:
        """`seeds` by row."""
        self._actors["evaluation"].load(weights)
        if self._spec.recipe.has_one_door():
            # A replica without a client leaves its seeds to the others.
            self.look_for_client()
            seeds = {row: hand for row, hand in seeds.items() if self.replicas[row].has_client()}
        if self._process_settings.have_changed():
            self._pause(self.indices)
        with self._process_settings.undone():
            return self._evaluator.evaluate(self._actors["evaluation"], terms, seeds)

    def confirm_and_evaluate(self, *arguments: Any) -> list[EvalEpisode]:
        self.confirm_pairing()
        return self.evaluate(*arguments)

    def meanwhile(self, method: WorkerMethod, *arguments: Any) -> list[Any]:
        """Another call, while training goes on. Repeat it until the list holds that call's result."""
        self._free_collector()
        if method not in self._background:
            # Envs that never wait leave no time to share, and training must not see an evaluation's settings.
            if not self._scheduler.overlapped or self._process_settings.have_changed():
                return [method(self, *arguments)]
            self._background.start(method, functools.partial(method, self, *arguments))
        return self._background.take(method)

    def has_lent_replicas(self) -> bool:
        """Whether any evaluation so far has used a training replica."""
        return self._evaluator.has_borrowed

    def prepare_lending(self) -> None:
        # A client may be long in coming, and must not be dropped for the sake of a new Env object.
        if not self._spec.recipe.has_one_door():
            self._evaluator.note_fingerprints()
            self.rewind()

    def film(self, weights: Weights, max_steps: int, seed: int) -> bytes | None:
        """An MP4 of one episode, or None if the env does not render. The first replica is rebuilt for it."""
        replica, actor = self.replicas[0], self._actors["evaluation"]
        if self._is_crowd or "rgb_array" not in replica.env.metadata.get("render_modes", ()):
            return None
        from .acting.video import VideoRecorder

        actor.load(weights)
        video = VideoRecorder()
        replica.close()
        replica.spec = replica.spec._replace(render_mode="rgb_array")
        player = Player(replica, actor, 0, max_steps, not self._scheduler.overlapped, video.watch)
        self._scheduler.run({0: player.play([seed], [])}, actor.act)
        return video.film()

    def move(self, watched_index: int, watched: Move | None, others: Move | None) -> MoveResult | None:
        """This worker's part in a turn of the test for a shared world."""
        moves = {row: watched if index == watched_index else others for row, index in enumerate(self.indices)}
        results = self._make_moves(self.replicas, {row: move for row, move in moves.items() if move})
        return results.get(watched_index - self.indices.start)

    def judge_process(self) -> WorldVerdict:
        """Whether a second env in this process has a world of its own, for a worker that has only one."""
        with self._guest_of(self.replicas[0]) as guest:
            pair = self.replicas[0], guest

            def turn(*moves: Move | None) -> MoveResult | None:
                return self._make_moves(pair, {row: move for row, move in enumerate(moves) if move}).get(0)

            try:
                guest.ready()
            except Exception:
                return WorldVerdict.SHARED
            return judge(turn, lambda: False)

    def rewind(self) -> None:
        """Forget the episodes that were played to test the envs."""
        for replica in self.replicas:
            replica.tally.take()
            replica.rewind()

    def has_cut_episodes(self) -> bool:
        return any(replica.observation is None for replica in self.replicas)

    def is_connected(self) -> bool:
        """Whether the envs' worlds are outside the process. For a plain env, that may take a reset to see."""
        replica = self.replicas[0]
        if self._is_connected is None:
            self._is_connected = replica.ready().is_connected() or self._connects_to_reset(replica)
        return self._is_connected

    def overlaps(self) -> bool:
        """Whether the envs wait, and their waits overlap."""
        return self._scheduler.overlapped

    def has_masks(self) -> bool:
        """Whether the envs say which actions are legal. Call it in an episode."""
        with contextlib.suppress(ConnectionFault):
            return (self._begun() or self.replicas)[0].has_mask()
        # Only asking for a mask can have failed.
        return True

    def env_with_legal_actions(self) -> str | None:
        """The name of the typed Env, if it defines them."""
        typed = self.replicas[0].ready().typed
        return type(typed.env).__name__ if typed and typed.schema.moves else None

    def has_wrappers(self) -> bool:
        stack = self.replicas[0].ready()
        return bool(self._spec.recipe.wrappers) if stack.is_crowd else stack.meter is not None

    def learning_wrapper(self) -> str | None:
        return self.replicas[0].ready().learning_wrapper()

    def reset(self, seeds: Sequence[int | None], options: Sequence[dict[str, Any]]) -> tuple[Batch, list[Any]]:
        self._pause(self.indices)
        self._scheduler.map(lambda row: self.replicas[row].begin(seeds[row], options[row]), range(len(self.replicas)))
        return observations_of(self.replicas), [replica.reset_info for replica in self.replicas]

    def step(self, actions: Sequence[Any]) -> VectorStep | ConnectionFault:
        self._pause(self.indices, ends_episodes=True)
        step = step_together(self.replicas, actions, self._scheduler.map)
        self._has_reward = self._has_reward or (isinstance(step, VectorStep) and bool(step.rewards.any()))
        return step

    def masks(self) -> list[np.ndarray]:
        self._pause(self.indices)
        return self._scheduler.map(lambda row: self.replicas[row].mask(), range(len(self.replicas)))

    def apply(self, function: Callable[[Any], Any], indices: Sequence[int]) -> list[Any]:
        """`function(env)` for some of this worker's replicas. Its exceptions reach the caller as they are."""
        self._pause(indices)
        return [function(self.replicas[index - self.indices.start].ready().env) for index in indices]

    def call_envs(self, call: EnvCall, indices: Sequence[int]) -> list[Any]:
        """The same for a call that may change the envs."""
        replicas = [self.replicas[index - self.indices.start] for index in indices]
        stack = next((replica.stack for replica in (*replicas, *self.replicas) if replica.stack), None)
        if self._free and call.is_pure() and stack:
            # Not on the env's own thread, where it would wait behind a step.
            return [call(stack.wrapped) for _ in replicas]
        self._pause(indices)
        with self._process_settings.noting(replicas[0].ready().classes() if call.may_change_env() else ()):
            return [replica.call(call) for replica in replicas]

    def status(self) -> WorkerStatus:
        faults = [self._faults.popleft() for _ in range(len(self._faults))]
        timings = [self._timings.popleft() for _ in range(len(self._timings))]
        self._has_reward = self._has_reward or any(
            getattr(replica.env.unwrapped, "has_reward", True) for replica in self.replicas if hasattr(replica, "env")
        )
        stack = self.replicas[0].stack if self.replicas else None
        is_stateful = bool(stack and stack.typed and stack.typed.has_stateful_mask)
        output, beats = self._launcher.take_output(), self._supervisor.beats
        return WorkerStatus(faults, output, beats, self._has_reward, has_stateful_mask=is_stateful, timings=timings)

    def let_go(self) -> None:
        """Close the envs. Connected ones do so all at once, since each may have last words to send."""
        if self._free:
            self._scheduler.among_jobs(self._free.end, False)

        def close(replica: Replica) -> None:
            replica.stop_looking()
            replica.close()

        async def close_together() -> None:
            await asyncio.gather(*(with_portal(close, replica) for replica in self.replicas))

        if self.replicas and self._spec.recipe.typed_class():
            wait(close_together(), self._spec.recipe.deadline_s() + 2 * CANCEL_S)
        for replica in self.replicas:
            replica.close()

    def close(self) -> None:
        try:
            self._is_closing = True
            self._background.have_ended(CANCEL_S)
            self.let_go()
        finally:
            self._launcher.stop()
            if self._door:
                self._door.close()

    def _begun(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.observation is not None]

    def _free_collector(self) -> FreeCollector:
        self._streams = self._streams or streams_for(self.replicas, self._actors["training"], self._is_crowd)
        self._free = free = self._free or self._scheduler.among_jobs(FreeCollector, self._streams, self._scheduler)
        return free

    def _supervise(self) -> None:
        """What would end the learner's current call must not end one that outlasts it."""
        if self._is_closing:
            raise GymwireError("The worker was told to stop.")
        if self._background.have_ended():
            self._launcher.revive(has_begun=self._spec.proven or "training" in self._actors)
            self._check()

    def _pause(self, indices: Iterable[int], ends_episodes: bool = False) -> None:
        """Until the next trade, nothing else uses these replicas."""
        while not self._background.have_ended(CHECK_EVERY_S):
            self._check()
        if self._free:
            self._scheduler.among_jobs(
                self._free.pause, [index - self.indices.start for index in indices], ends_episodes
            )

    def _lending(self, row: int) -> contextlib.AbstractContextManager[Any]:
        if self._free:
            return self._free.lending(row)
        lease = contextlib.ExitStack()
        lease.callback(self.replicas[row].rest)
        return lease

    def _connects_to_reset(self, replica: Replica) -> bool:
        with noting_connects() as addresses:
            self._make_moves([replica], {0: Move(True, 0)})
        replica.rewind()
        return bool(addresses) or replica.ready().is_connected()

    def _map(self, method: Callable[[Replica], Any], replicas: Sequence[Replica]) -> None:
        if replicas:
            self._scheduler.map(
                lambda row: method(self.replicas[row]), [each.index - self.indices.start for each in replicas]
            )

    def _make_moves(self, replicas: Sequence[Replica], moves: Mapping[int, Move]) -> dict[int, MoveResult | None]:
        make = Move.make if self._scheduler.overlapped else Move.make_alone
        return dict(zip(moves, self._scheduler.map(lambda row: make(moves[row], replicas[row]), moves), strict=True))

    @contextlib.contextmanager
    def _guest_of(self, replica: Replica) -> Iterator[Replica]:
        shared = replica.simulator if self._spec.recipe.launch_per == "worker" else None
        guest = self._replica(
            self._spec.for_evaluation()._replace(proven=True), replica.index, shared, f"evaluation-{replica.index}"
        )
        try:
            yield guest
        finally:
            guest.close()
            if guest.simulator and not shared:
                self._launcher.stop(guest.simulator)

    def _replica(self, spec: ReplicaSpec, index: int, shared: Simulator | None, name: str) -> Replica:
        own = self._launcher.launch(spec.recipe, index, name) if spec.recipe.launch_per == "replica" else None
        replica = Replica(spec, index, own or shared, self._report)
        replica.on_beat = self._timings.append
        return replica

    def _report(self, fault: Fault) -> None:
        self._faults.append(fault)
        self._supervisor.beats += 1
