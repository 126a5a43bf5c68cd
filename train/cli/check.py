"""`gymwire check`: try an env and a config without training, and list every problem."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...envs.adapters.adapter import TypedAdapter
from ...envs.crowds.crowd import Entry
from ...envs.errors import ConnectionFault, EpisodeRestarted, GymwireError, brief
from ...envs.spaces.schema import schema_of
from ...workers.batches import allocate, by_key, setter, take
from ...workers.hosts.base import Placement, PoolListener
from ...workers.pool import Pool
from ...workers.tracebacks import describe_bug
from ...workers.worker import Worker
from ...workers.worlds.isolation import WorldVerdict
from ...workers.worlds.replica import Replica
from ...workers.worlds.scores import Outcome
from ...workers.worlds.spec import ReplicaSpec
from ..cluster.worlds import SHARED_PROCESS, SHARED_WORLD
from ..config.preflight import build_callbacks, check_device, check_pace, check_workers, check_wrappers, users_code
from ..config.settings import Settings
from ..runs.logs.punctuality import Punctuality
from .arguments import read_job
from .display import say, show_punctuality

EPISODES = 3
# An episode is left after this many steps or seconds.
MAX_STEPS, MAX_S = 2000, 5
# A second connection may take this long for a reply, or three times as long as the first one's slowest.
LEAST_TIMEOUT_S = 5
UNFINISHED = "left unfinished"
ENDLESS = (
    f"An episode did not end within {MAX_STEPS:,} steps or {MAX_S} s. Set env.max_episode_steps to give it a limit."
)


class Checker:
    """One try of a config, and the problems that it has shown."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # By their first words, so that one cause is not listed once for each episode.
        self.problems: dict[str, str] = {}
        self._replies: list[float] = []
        self._rewarded, self._slowest_reset_s = False, 0.0
        self._spaces: Any = None
        self._has_mask = self._is_crowd = False
        self._seeds = itertools.count(settings.seed)

    def note(self, problem: str) -> None:
        self.problems.setdefault(problem.partition("(got")[0][:80], problem)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except (GymwireError, ConnectionFault) as error:
            self.note(str(error).removeprefix("Replica 0: "))
        except Exception as error:
            self.note(f"The env failed with {describe_bug(error)}")

    def run(self) -> None:
        settings = self.settings
        with self.attempt():
            check_workers(settings, not settings.ray.address)
        with self.attempt():
            check_pace(settings)
        with self.attempt():
            self._check_env()
        with self.attempt():
            check_device(settings.device)
        with self.attempt():
            build_callbacks(settings)
        with self.attempt():
            self._check_algorithm()

    def _check_algorithm(self) -> None:
        from ..config.algorithm import Algorithm
        from ..config.spaces_only import SpacesOnlyEnv
        from ..learners.lock_step_learner import refuse_lock_step, why_lock_step

        algorithm = Algorithm(self.settings.algo)
        if self._spaces:
            algorithm.check_legal_actions(self.settings.env.name_if_masked())
            model = algorithm.check_fit(SpacesOnlyEnv(*self._spaces))
            refuse_lock_step(why_lock_step(model), self.settings, self._is_crowd)
            say(f"{algorithm.name} fits these spaces.")
        if self._has_mask and not algorithm.honours_masks:
            say(f"{algorithm.name} ignores the env's action mask. With algo=maskable_ppo, it holds.")

    def _is_masked(self) -> bool:
        from ..config.algorithm import Algorithm

        # `_check_algorithm` reports an algorithm that does not load.
        with contextlib.suppress(Exception):
            return Algorithm(self.settings.algo).honours_masks
        return False

    def _check_env(self) -> None:
        with users_code("env.id"):
            typed = self.settings.env.typed_class()
            schema = schema_of(typed) if typed and not self.settings.env.lacks_messages() else None
        undeclared = schema.problems if schema else []
        if schema:
            say(schema.describe() + "\n")
        for problem in undeclared:
            self.note(problem)
        with contextlib.closing(Worker(0, range(1), lambda: None)) as worker, warnings.catch_warnings(action="ignore"):
            # A person may have to start the client first.
            recipe = self.settings.env
            recipe = recipe if recipe.has_one_door() else recipe.model_copy(update={"patience_s": MAX_S})
            facts = worker.start(
                ReplicaSpec(
                    recipe,
                    (self.settings.seed,),
                    None if undeclared else self.settings.layout(),
                    is_masked=self._is_masked(),
                )
            )
            if facts.published is not None and (typed := recipe.with_published(facts.published).typed_class()):
                say(schema_of(typed).describe() + "\n")
            say(f"Observation space: {facts.observation_space}\nAction space: {facts.action_space}")
            self._spaces, self._is_crowd = None if undeclared else facts[:2], facts.is_crowd
            with self.attempt():
                check_wrappers(worker.learning_wrapper())
            with self.attempt():
                self._play(worker.replicas[0])
            status, punctuality = worker.status(), Punctuality()
            punctuality.add(status.timings)
            show_punctuality(punctuality.figures())
            for fault in status.faults:
                if not any(fault.message in problem for problem in self.problems.values()):
                    self.note(f"A fault ({fault.kind}): {fault.message}")
        if recipe.replicas > 1 and not self.problems:
            self._check_worlds()

    def _check_worlds(self) -> None:
        if self.settings.env.has_own_simulators():
            say("A world for each connection: yes, since each has its own simulator")
            return
        if self.settings.env.listens() or getattr(self.settings.env.connection_class(), "has_one_world", False):
            return
        if self.settings.env.period_s:
            say(f"A world for each connection: {WorldVerdict.REAL_TIME.value}")
            return
        env, slowest_s = self.settings.env, max([self._slowest_reset_s, *self._replies])
        timeout_s = min(max(LEAST_TIMEOUT_S, 3 * slowest_s), env.deadline_s())
        spec = ReplicaSpec(
            env.model_copy(update={"timeout_s": timeout_s}), (self.settings.seed,), self.settings.layout()
        )
        with contextlib.closing(
            Pool(spec._replace(is_masked=self._is_masked()), 2, Placement(count=0), PoolListener())
        ) as pool:
            verdict = pool.judge_worlds()
            say(f"A world for each {'connection' if pool.is_connected() else 'env'}: {verdict.value}")
            if verdict is WorldVerdict.SHARED:
                self.note(SHARED_WORLD if pool.is_connected() else SHARED_PROCESS)
            elif verdict is WorldVerdict.DISTURBED:
                self.note(
                    "A second connection changed the first one's episode, so they share a world or a random generator. "
                    "Give each its own, or set env.replicas=1."
                )

    def _play(self, replica: Replica) -> None:
        endings = set()
        if self.settings.env.typed_class():
            say(f"Waiting for the first frame. A reply may take {self.settings.env.deadline_s():g} s (env.timeout_s).")
        for number in range(EPISODES):
            asked = time.perf_counter()
            replica.begin()
            self._slowest_reset_s = max(self._slowest_reset_s, time.perf_counter() - asked)
            with self.attempt():
                watched = _WatchedAgent(replica) if self._is_crowd else None
                endings.add(ending := self._play_episode(replica, watched))
                outcome = watched.outcome if watched else replica.tally.take() or replica.tally.so_far()
                name = f"Episode {number + 1}" + (
                    f" of agent {watched.agent}, one of {watched.company}" if watched else ""
                )
                wrapped = f" ({outcome.wrapped_reward:,.4g} through the wrappers)" * outcome.differs()
                say(f"{name}: reward {outcome.reward:,.4g}{wrapped} in {outcome.length:,} steps, {ending}")
        if UNFINISHED in endings and not endings & {"terminated", "truncated"} and not self.settings.env.time_limit():
            self.note(ENDLESS)
        if self._replies:
            median, slow, slowest = np.percentile(self._replies, [50, 99, 100]) * 1000
            times = f"median {median:.3g} ms, 99% {slow:.3g} ms, slowest {slowest:.3g} ms"
            say(f"Reply times over {len(self._replies):,} steps: {times}")
        env = replica.env.unwrapped
        if isinstance(env, TypedAdapter):
            if not (self.settings.env.period_s or any("nobody asked" in problem for problem in self.problems.values())):
                env.session.confirm_pairing()
                say("Unasked frames: none")
            if self._replies and not (env.has_reward or self._rewarded):
                self.note('No frame had a "reward". Send one, or define reward(self, observe, action) on the Env.')

    def _play_episode(self, replica: Replica, watched: _WatchedAgent | None) -> str:
        started = time.monotonic()
        while replica.length < MAX_STEPS and time.monotonic() - started < MAX_S:
            self._check_observation(replica)
            try:
                self._has_mask = self._has_mask or replica.has_mask()
                action, asked = replica.random_action(next(self._seeds)), time.perf_counter()
                reward, terminated, truncated, _ = replica.step(action)
            except EpisodeRestarted:
                return "truncated"
            except ConnectionFault:
                return "cut by a fault"
            if watched:
                reward, terminated, truncated = watched.follow(replica.observation, terminated or truncated)
            self._replies.append(time.perf_counter() - asked)
            self._rewarded = self._rewarded or bool(reward)
            if not np.isfinite(reward):
                self.note(f"A reward is {reward}.")
            if terminated or truncated:
                self._check_observation(replica)
                return "terminated" if terminated else "truncated"
        if replica.length >= MAX_STEPS and not self.settings.env.time_limit():
            self.note(ENDLESS)
        return UNFINISHED

    def _check_observation(self, replica: Replica) -> None:
        space = replica.env.observation_space
        # In the space's own dtype, as a policy gets it.
        row = allocate(space, 1)
        for observation in replica.observations():
            setter(row)(0, observation)
            if not all(np.isfinite(part).all() for part in by_key(row).values()):
                self.note("An observation holds NaN or infinity.")
            elif take(row, 0) not in space:
                self.note(f"An observation lies outside the observation space (got {brief(observation)}).")


class _WatchedAgent:
    """The first agent of a crowd that has just been reset, and its episode so far."""

    def __init__(self, replica: Replica) -> None:
        self.agent, self.company = replica.observation[0].agent, len(replica.observation)
        self.outcome = Outcome(0, 0, 0)

    def follow(self, entries: list[Entry], is_world_over: bool) -> tuple[float, bool, bool]:
        """Its reward and endings in one turn of the world."""
        if not (entry := next((entry for entry in entries if entry.agent == self.agent), None)):
            return 0.0, False, is_world_over
        seen = self.outcome.wrapped_reward + entry.reward
        reward, length = entry.totals[:2] if entry.totals else (seen, self.outcome.length + 1)
        self.outcome = Outcome(reward, length, seen)
        return entry.reward, entry.terminated, entry.truncated or is_world_over


def main(words: list[str]) -> int:
    problems: list[str] = []
    for config in read_job(words).configs():
        checker = Checker(config.settings)
        checker.run()
        problems += checker.problems.values()
    count = f"{len(problems)} problem{'s' * (len(problems) > 1)}:" if problems else "No problems found."
    say("\n".join(["", count, *(f"- {problem}" for problem in problems)]))
    return 1 if problems else 0
