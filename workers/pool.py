"""The learner's handle on all the workers. It calls them together and replaces those that die."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..envs.errors import ConnectionFault, GymwireError
from .actors import ActorPlan
from .hosts import Host, Learner, LocalHost, NoRoom, Placement, WorkerLost
from .replica import Fault, Plan
from .rollouts import Fragment, Request
from .scheduler import Times
from .session import is_private
from .trials import Trial
from .worker import News

# A worker that is silent for this much longer than one exchange may take is blocked.
GRACE_S = 5
# Importing and building envs and policies is slow by nature.
SETUP_S = 120
MAX_LOSSES_IN_A_ROW = 5
# How long a replacement holds out for its CPUs before it runs without a reservation.
RESERVATION_S = 5


class Pool:
    """Needs a Ray session, unless `placement.count` is 0."""

    def __init__(self, plan: Plan, replicas: int, placement: Placement, learner: Learner) -> None:
        self.replicas = replicas
        self._plan, self._placement, self._learner = plan, placement, learner
        self._count = placement.count_for(replicas)
        shares = np.array_split(np.arange(replicas), max(self._count, 1))
        self.shards = [range(share[0], share[-1] + 1) for share in shares]
        # How often each worker has been replaced.
        self.generations = [0] * len(self.shards)
        self._silence_s = plan.recipe.deadline_s() + GRACE_S
        # What a new worker must be told before it can take another's place.
        self._setup: dict[str, tuple[Any, ...]] = {"seed_globals": ()} if self._count else {}
        self._hosts: list[Host] = []
        try:
            self._hosts += (self._new_host(number, placement) for number in range(len(self.shards)))
            self.places = [host.ready() for host in self._hosts]
            self.observation_space, self.action_space = self._set_up(range(len(self.shards)))
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerLost):
                raise GymwireError(f"A worker was lost while it started: {error}") from None
            raise

    def begin(self) -> None:
        """Connect, and start the first episodes."""
        self.call("begin", setup=True)
        self._plan = self._plan._replace(proven=True)
        self._setup["begin"] = ()

    def install(self, plan: ActorPlan, action_noise: Any = None) -> None:
        self.call("install", plan, action_noise, setup=True)
        self._setup["install"] = (plan, action_noise)

    def collect(self, request: Request) -> tuple[Fragment, Times]:
        """A fragment of all replicas, and where the average worker's time went."""
        fragments, times = zip(*self.call("collect", request), strict=True)
        return Fragment.merge(fragments), Times(*(sum(part) / len(part) for part in zip(*times, strict=True)))

    def evaluate(self, weights: list[np.ndarray], seeds: Sequence[int], max_steps: int, borrow: bool) -> list[Trial]:
        own = {number: (seeds[number :: len(self.shards)],) for number in range(len(self.shards))}
        shares = self.call("evaluate", weights, max_steps, borrow, own=own)
        return sorted(trial for trials in shares for trial in trials)

    def call(
        self,
        method: str,
        *shared: Any,
        own: Mapping[int, tuple[Any, ...]] | None = None,
        setup: bool = False,
        repeatable: bool = True,
    ) -> list[Any]:
        """`Worker.method(*shared, *own[number])` on the workers that `own` names, or on all.

        The replacement of a lost worker gets the call again. If it is not `repeatable`, its result is a fault.
        """
        own = dict.fromkeys(range(len(self.shards)), ()) if own is None else own
        silence_s = max(SETUP_S, self._silence_s) if setup else self._silence_s
        losses = dict.fromkeys(own, 0)

        def recover(number: int, loss: WorkerLost) -> ConnectionFault | None:
            while True:
                losses[number] += 1
                self._learner.listen(News([Fault("worker", f"worker {number}", str(loss))]))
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
        for host in hosts:
            host.close()

    def _exchange(
        self,
        method: str,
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
            self._learner.check()
            for number in pending:
                try:
                    reply = self._hosts[number].poll()
                except WorkerLost as loss:
                    self._learner.check()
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
            return LocalHost(self.shards[0], self._learner)
        from .direct import DirectHost, RayHost

        host = DirectHost if is_private() else RayHost
        return host(number, self.shards[number], placement, self._learner, replaces=self.generations[number] > 0)

    def _set_up(self, numbers: Sequence[int]) -> Any:
        """Start new workers. Returns the spaces of their envs."""
        silence_s = max(SETUP_S, self._silence_s)
        plans = {n: (self._plan._replace(entropy=(*self._plan.entropy, self.generations[n])),) for n in numbers}
        spaces = self._exchange("start", (), plans, silence_s)[0]
        for method, arguments in self._setup.items():
            self._exchange(method, arguments, dict.fromkeys(numbers, ()), silence_s)
        return spaces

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
        self._learner.listen(News(moved={number: self.places[number]}))
