"""All the workers of a run."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from ..envs.connections.door import Door
from ..envs.errors import ConnectionFault, GymwireError, ProtocolError
from ..envs.recipe import EnvRecipe
from .acting.actor import ActorPlan, Weights
from .acting.collector import Collected
from .acting.eval_episodes import EvalEpisode
from .acting.evaluator import EvalTerms
from .acting.fragments import Fragment, FragmentRequest
from .acting.free_collector import Delivery, Order
from .acting.probe import Probe
from .acting.scheduler import TimeSpent
from .acting.seed_dealer import SeedDealer
from .acting.validation import bad_observation
from .batches import Batch, join
from .hosts.base import Host, NoRoom, Placement, PoolListener, WorkerLost
from .hosts.local_host import LocalHost
from .hosts.session import is_private, node_address
from .worker import EnvFacts, Role, Worker, WorkerMethod, WorkerStatus
from .worlds.calls import CallJournal, EnvCall
from .worlds.isolation import Move, MoveResult, WorldVerdict, judge
from .worlds.replica import Fault
from .worlds.spec import ReplicaSpec

# A worker that is silent for this much longer than one exchange may take is blocked.
GRACE_S = 5
# Importing and building envs and policies is slow by nature.
SETUP_S = 120
MAX_LOSSES_IN_A_ROW = 5
# How long a replacement holds out for its CPUs before it runs without a reservation.
RESERVATION_S = 5

# Work that goes on beside training, with `pace=free`. Each `next` asks the workers once, and the last gets the result.
type Meanwhile[T] = Generator[None, None, T]


class Pool:
    """The learner's handle on all the workers: calls them together, and replaces those that die.

    Needs a Ray session, unless `placement.count` is 0. `remote_host` is the class of the workers' hosts, which by
    default suits the session.
    """

    def __init__(
        self, spec: ReplicaSpec, replicas: int, placement: Placement, listener: PoolListener, remote_host: Any = None
    ) -> None:
        self.replicas, self.layout = replicas, spec.layout
        self._spec, self._placement, self._listener = spec._replace(replicas=replicas), placement, listener
        # How many streams a replica counts for in a rollout. A crowd may have more or fewer at any time.
        self.agents = 1
        self._remote_host = remote_host
        self._count = placement.count_for(replicas)
        shares = np.array_split(np.arange(replicas), max(self._count, 1))
        self.shards = [range(share[0], share[-1] + 1) for share in shares]
        # How often each worker has been replaced.
        self.generations = [0] * len(self.shards)
        self._silence_s = spec.recipe.deadline_s() + GRACE_S
        # What a new worker must be told before it can take another's place.
        self._setup: dict[WorkerMethod, tuple[Any, ...]] = {Worker.seed_globals: ()} if self._count else {}
        self._actor_plans: dict[Role, ActorPlan] = {}
        self._journals = [CallJournal() for _ in range(replicas)]
        self._hosts: list[Host] = []
        self._door: Door | None = None
        # The worker that is asked for all.
        self._spokesman = 0
        try:
            if spec.recipe.has_one_door():
                self._open_door()
            self._hosts += (self._new_host(number, placement) for number in range(len(self.shards)))
            self.places = [host.ready() for host in self._hosts]
            self.observation_space, self.action_space, self._is_typed, self.is_crowd, self.published = self._start()
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerLost):
                raise GymwireError(f"A worker was lost while it started: {error}") from None
            raise

    @property
    def recipe(self) -> EnvRecipe:
        """With any messages that the outside has published."""
        return self._spec.recipe

    @property
    def columns(self) -> int:
        """The number of envs, as SB3 sees it."""
        return self.replicas * self.agents

    def begin(self, replacements_too: bool = True) -> None:
        """Connect, and start the first episodes. Free streams start their own, so no replacement need wait for all."""
        has_one_door = self.recipe.has_one_door()
        if has_one_door:
            self._await_client()
        else:
            self.call(Worker.begin, setup=True)
        self._spec = self._spec._replace(proven=True)
        if replacements_too and not has_one_door:
            self._setup[Worker.begin] = ()

    def addresses(self, whole: bool) -> list[str]:
        """For each replica, a text that is the same as another's if they are sent to the same place."""
        recipe = self._spec.recipe
        return [
            recipe.address(index, number if recipe.launch_per == "worker" else index, whole)
            for number, shard in enumerate(self.shards)
            for index in shard
        ]

    def judge_worlds(self) -> WorldVerdict:
        """Whether the replicas have a world each. Call it before `begin`."""
        addresses = self.addresses(whole=False)
        counts = Counter(addresses)
        watched_index = next((index for index, address in enumerate(addresses) if counts[address] > 1), 0)

        def turn(watched: Move | None, others: Move | None) -> MoveResult | None:
            results = self.call(Worker.move, watched_index, watched, others, setup=True)
            return next((result for result in results if result is not None), None)

        verdict = judge(turn, self.is_connected)
        self.call(Worker.rewind)
        return verdict

    def judge_process(self) -> WorldVerdict:
        """Whether an env that is alone in its process could have a second one beside it. Call it before `begin`."""
        verdict = self.ask_one(Worker.judge_process)
        self.call(Worker.rewind)
        return verdict

    def is_connected(self) -> bool:
        return self.ask_one(Worker.is_connected)

    def has_wrappers(self) -> bool:
        """Whether any lie outside the place where episodes are measured."""
        return self.ask_one(Worker.has_wrappers)

    def has_masks(self) -> bool:
        """Whether the envs say which actions are legal. Call it after `begin`."""
        return self.ask_one(Worker.has_masks)

    def learning_wrapper(self) -> str | None:
        return self.ask_one(Worker.learning_wrapper)

    def observe(self) -> Batch:
        if self._door:
            self._await_client()
        observations = join([part for part in self.call(Worker.observe, setup=True) if part is not None])
        if found := bad_observation(observations, self.observation_space):
            raise ProtocolError(f"{'An agent' if self.is_crowd else f'Replica {found.row}'}: {found.problem}")
        return observations

    def deploy(self, role: Role, plan: ActorPlan, weights: Weights, probe: Probe) -> bool:
        """Whether every worker's actor for the role, made from this plan, agrees with the probe."""
        if self._actor_plans.get(role) is not plan:
            self.call(Worker.install, role, plan, setup=True)
            self._actor_plans[role] = plan
        return all(self.call(Worker.agrees, role, weights, probe))

    def collect(self, request: FragmentRequest) -> Collected:
        """A fragment of all replicas, with the times of the average worker."""
        return _merged(self.call(Worker.collect, request))

    def collect_quota(self, request: FragmentRequest, version: int, quota: int) -> Collected:
        """The same from crowds, each of which gives at least `quota` steps."""
        return _merged(self.call(Worker.collect_quota, request, version, quota))

    def trade(self, order: Order, allowances: Sequence[int]) -> list[Delivery]:
        """With `pace=free`. Each worker has an allowance of its own."""
        return self.call(Worker.trade, order, own={number: (each,) for number, each in enumerate(allowances)})

    def confirm_pairing(self) -> None:
        """Raise `UnaskedFrame` unless every open connection's replies have answered their own requests."""
        if self._is_typed:
            self.call(Worker.confirm_pairing)

    def confirm_pairing_meanwhile(self) -> Meanwhile[None]:
        """The same for the replies so far, while training goes on."""
        if self._is_typed:
            yield from self._meanwhile(Worker.confirm_pairing, (), dict.fromkeys(range(len(self.shards)), ()))

    def confirm_pairing_after_failure(self) -> None:
        """The same when a call has been given up. A worker that is lost has taken its connections with it."""
        if self._is_typed:
            for host in self._hosts:
                host.interrupt()
            everyone = dict.fromkeys(range(len(self.shards)), ())
            self._exchange(Worker.confirm_pairing, (), everyone, self._silence_s, lambda _, loss: loss)

    def evaluate(self, weights: Weights, seeds: Sequence[int], terms: EvalTerms) -> list[EvalEpisode]:
        dealer = self._dealer(seeds)
        while shares := dealer.deal():
            dealer.take(self.call(Worker.evaluate, weights, terms, own=shares, setup=True))
        return dealer.episodes

    def evaluate_meanwhile(
        self, weights: Weights, seeds: Sequence[int], terms: EvalTerms
    ) -> Meanwhile[list[EvalEpisode]]:
        """`confirm_pairing` and then `evaluate`, while training goes on. The weights must not change meanwhile."""
        shared, dealer = (weights, terms), self._dealer(seeds)
        while shares := dealer.deal():
            dealer.take((yield from self._meanwhile(Worker.confirm_and_evaluate, shared, shares)))
        return dealer.episodes

    def on_envs(self, function: Callable[[Any], Any], indices: Sequence[int]) -> list[Any]:
        """`function(env)` for each of these replicas. An `EnvCall` is made again on any env that replaces theirs."""
        shares = {number: [index for index in indices if index in shard] for number, shard in enumerate(self.shards)}
        own = {number: (share,) for number, share in shares.items() if share}
        results = self.call(Worker.call_envs if isinstance(function, EnvCall) else Worker.apply, function, own=own)
        if isinstance(function, EnvCall) and self._count and function.may_change_env():
            # The caller may go on changing the arguments.
            kept = cloudpickle.loads(cloudpickle.dumps(function))
            for index in indices:
                self._journals[index].add(kept)
        found = {}
        for (share,), values in zip(own.values(), results, strict=True):
            found.update(zip(share, values, strict=True))
        return [found[index] for index in indices]

    def ask_one(self, method: WorkerMethod) -> Any:
        """For what all workers would answer alike."""
        return self.call(method, own={self._spokesman: ()}, setup=True)[0]

    def call(
        self,
        method: WorkerMethod,
        *shared: Any,
        own: Mapping[int, tuple[Any, ...]] | None = None,
        setup: bool = False,
        repeatable: bool = True,
    ) -> list[Any]:
        """`method(worker, *shared, *own[number])` on the workers that `own` names, or on all.

        The replacement of a lost worker gets the call again. If it is not `repeatable`, its result is a fault.
        """
        own = dict.fromkeys(range(len(self.shards)), ()) if own is None else own
        silence_s = max(SETUP_S, self._silence_s) if setup else self._silence_s
        losses = dict.fromkeys(own, 0)

        def recover(number: int, loss: WorkerLost) -> ConnectionFault | None:
            while True:
                losses[number] += 1
                self._listener.listen(WorkerStatus([Fault("worker", f"worker {number}", str(loss))]))
                if losses[number] >= MAX_LOSSES_IN_A_ROW:
                    raise GymwireError(f"Worker {number} was lost {losses[number]} times in a row: {loss}") from None
                try:
                    self._replace(number)
                except WorkerLost as again:
                    loss = again
                else:
                    return None if repeatable else ConnectionFault(f"Worker {number} was lost: {loss}", "worker")

        return self._exchange(method, shared, own, silence_s, recover)

    def close(self) -> None:
        hosts, self._hosts = self._hosts, []
        with contextlib.ExitStack() as stack:
            if self._door:
                stack.callback(self._door.close)
            for host in hosts:
                host.close()

    def _open_door(self) -> None:
        self._door = self.recipe.open_door()
        self._door.replicas = self.replicas
        is_elsewhere = self._count and not is_private()
        ticket = self._door.relay_from(node_address()) if is_elsewhere else self._door.ticket
        self._spec = self._spec._replace(recipe=self.recipe.with_ticket(ticket))

    def _await_client(self) -> None:
        """The run begins with the first that answers."""
        setting = "launch_timeout_s" if self.recipe.launch else "patience_s"
        limit_s, started = getattr(self.recipe, setting), time.monotonic()
        while not any(found := self.call(Worker.look_for_client, setup=True)):
            if self._door and time.monotonic() - started > limit_s:
                raise GymwireError(f"No client at {self._door.url} has answered within {limit_s:g} s (env.{setting}).")
        self._spokesman = found.index(True)

    def _start(self) -> EnvFacts:
        """Where the outside publishes its messages, the first worker learns them for all."""
        numbers = range(len(self.shards))
        if not self.recipe.lacks_messages():
            return self._set_up(numbers)
        facts = self._set_up(numbers[:1])
        self._spec = self._spec._replace(recipe=self.recipe.with_published(facts.published))
        if numbers[1:]:
            self._set_up(numbers[1:])
        return facts

    def _dealer(self, seeds: Sequence[int]) -> SeedDealer:
        return SeedDealer(seeds, self.shards, self.recipe.patience_s, self._door and self._door.url)

    def _meanwhile(
        self, method: WorkerMethod, shared: tuple[Any, ...], own: Mapping[int, tuple[Any, ...]]
    ) -> Meanwhile[list[Any]]:
        results = []
        while True:
            replies = dict(zip(own, self.call(Worker.meanwhile, method, *shared, own=own, setup=True), strict=True))
            results += (reply[0] for reply in replies.values() if reply)
            if not (own := {number: own[number] for number in own if not replies[number]}):
                return results
            yield

    def _exchange(
        self,
        method: WorkerMethod,
        shared: tuple[Any, ...],
        own: Mapping[int, tuple[Any, ...]],
        silence_s: float,
        recover: Callable[[int, WorkerLost], Any] | None = None,
    ) -> list[Any]:
        if not self._hosts:
            raise GymwireError("The workers have been closed.")
        packed = self._hosts[0].pack(method, shared, len(own))
        for number, arguments in own.items():
            self._hosts[number].send(method, packed, arguments, silence_s)
        results: dict[int, Any] = {}
        while pending := [number for number in own if number not in results]:
            self._listener.check()
            for number in pending:
                try:
                    reply = self._hosts[number].poll()
                except WorkerLost as loss:
                    self._listener.check()
                    if not recover:
                        raise
                    if fault := recover(number, loss):
                        results[number] = fault
                    else:
                        self._hosts[number].send(method, packed, own[number], silence_s)
                    continue
                if reply and reply.error:
                    raise reply.error
                if reply:
                    results[number] = reply.result
        return [results[number] for number in own]

    def _new_host(self, number: int, placement: Placement) -> Host:
        if not self._count:
            return LocalHost(self.shards[0], self._listener)
        from .hosts.ray_host import RayHost
        from .hosts.socket_host import SocketHost

        host = self._remote_host or (SocketHost if is_private() else RayHost)
        return host(number, self.shards[number], placement, self._listener, replaces=self.generations[number] > 0)

    def _set_up(self, numbers: Sequence[int]) -> EnvFacts:
        """Start new workers."""
        silence_s = max(SETUP_S, self._silence_s)
        starts = {
            number: (
                self._spec._replace(entropy=(*self._spec.entropy, self.generations[number])),
                [self._journals[index] for index in self.shards[number]],
            )
            for number in numbers
        }
        facts = self._exchange(Worker.start, (), starts, silence_s)[0]
        for method, arguments in (
            *self._setup.items(),
            *((Worker.install, each) for each in self._actor_plans.items()),
        ):
            self._exchange(method, arguments, dict.fromkeys(numbers, ()), silence_s)
        return facts

    def _replace(self, number: int) -> None:
        self.generations[number] += 1
        # After the loss of a node, crowding the others is better than stopping.
        hopeful = self._placement.model_copy(update={"wait_s": RESERVATION_S})
        modest = self._placement.model_copy(update={"cpus": 0})
        for placement in (modest,) if is_private() else (hopeful, modest):
            self._hosts[number].close(gently=False)
            self._hosts[number] = self._new_host(number, placement)
            try:
                self.places[number] = self._hosts[number].ready()
                break
            except NoRoom:
                if placement is modest:
                    raise
        self._set_up([number])
        self._listener.listen(WorkerStatus(moved={number: self.places[number]}))


def _merged(parts: Sequence[Collected]) -> Collected:
    fragments, times, seconds = zip(*parts, strict=True)
    return Collected(Fragment.merge(fragments), TimeSpent.mean(times), [each for part in seconds for each in part])
