"""Stepping all of a worker's replicas once, with actions that the caller has chosen."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...envs.errors import ConnectionFault
from ..batches import Batch, allocate, setter
from .replica import Replica
from .scores import Outcome

# Calls a function for each row, overlapping the waits.
MapRows = Callable[[Callable[[int], Any], Iterable[int]], list[Any]]


class VectorStep(NamedTuple):
    """One lock-step row of each replica."""

    observations: Batch
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    reset_infos: list[dict[str, Any]]
    # For each replica whose env has ended an episode of its own.
    outcomes: list[Outcome | None]


def observations_of(replicas: Sequence[Replica]) -> Batch:
    observations = [observation for replica in replicas for observation in replica.observations()]
    batch = allocate(replicas[0].env.observation_space, len(observations))
    store = setter(batch)
    for row, observation in enumerate(observations):
        store(row, observation)
    return batch


def step_together(
    replicas: Sequence[Replica], actions: Sequence[Any], map_rows: MapRows
) -> VectorStep | ConnectionFault:
    """As SB3's DummyVecEnv of Monitors does it. A fault is returned once its replica is back."""
    rewards, dones = np.zeros(len(replicas), np.float32), np.zeros(len(replicas), bool)

    def step(row: int) -> dict[str, Any] | ConnectionFault:
        replica = replicas[row]
        try:
            rewards[row], terminated, truncated, info = replica.step(actions[row])
        except ConnectionFault as fault:
            replica.begin()
            return ConnectionFault(f"Replica {replica.index} lost its episode: {fault}", fault.kind)
        info = {**info, "TimeLimit.truncated": truncated and not terminated}
        if terminated or truncated:
            dones[row] = True
            info = copy.deepcopy({**info, "terminal_observation": replica.observation})
            replica.begin()
        return info

    infos = map_rows(step, range(len(replicas)))
    outcomes = [replica.tally.take() for replica in replicas]
    fault = next((info for info in infos if isinstance(info, ConnectionFault)), None)
    reset_infos = [replica.reset_info for replica in replicas]
    return fault or VectorStep(observations_of(replicas), rewards, dones, infos, reset_infos, outcomes)
