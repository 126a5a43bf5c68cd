"""Playing whole episodes on given seeds with a policy's most likely actions."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..envs.errors import ConnectionFault, ProtocolError
from .actors import Actor
from .batches import bad_observation, setter, take
from .replica import Replica
from .scheduler import Job

# How often an episode is started on its seed before the seed is reported as unfinished.
MAX_TRIES = 20


class Trial(NamedTuple):
    seed: int
    # None if faults cut every try.
    reward: float | None
    length: int
    # It was stopped at the step limit.
    endless: bool = False


def play(
    replica: Replica,
    row: int,
    actor: Actor,
    seeds: Sequence[int],
    max_steps: int,
    trials: list[Trial],
    watch: Callable[[Replica], None] | None = None,
) -> Job:
    """A cut episode is played again on its seed: leaving it out would favour short episodes."""
    show, shown = setter(actor.observations), take(actor.observations, slice(row, row + 1))
    actor.noise[row] = 0
    for seed in seeds:
        trial = Trial(seed, None, 0)
        for _ in range(MAX_TRIES):
            replica.begin(seed)
            actor.starts[row], ended = True, False
            try:
                while not ended and replica.length < max_steps:
                    if watch:
                        watch(replica)
                    show(row, replica.observation)
                    if found := bad_observation(shown, actor.plan.observation_space, leading=1):
                        raise ProtocolError(found[1])
                    yield
                    _, terminated, truncated, _ = replica.step(actor.for_env(actor.actions[row]))
                    ended = terminated or truncated
            except ConnectionFault:
                continue
            if not math.isfinite(replica.total_reward):
                raise ProtocolError(f"the env's reward is NaN or infinite in the episode with seed {seed}.")
            trial = Trial(seed, replica.total_reward, replica.length, endless=not ended)
            break
        trials.append(trial)
    replica.abandon()
