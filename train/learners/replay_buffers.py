"""Writing into a replay buffer of any class, where a fault may cut an episode after its newest step is stored."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from ...workers.batches import Batch
from ...workers.internals.sb3_internals import end_her_episode
from ...workers.libraries import is_stock
from ..sources.rollout import Rollout


class Transitions(NamedTuple):
    """One step of every replica, as the arguments of a replay buffer's `add`."""

    before: Batch
    after: Batch
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]


class ReplayWriter:
    """The writer of a replay buffer. It stores a cut step as a truncation, whatever the buffer makes of time limits.

    SB3's own buffers are corrected afterwards. A user's `add` may do anything with a step, so it gets the last of a
    fragment only once the next fragment shows whether that was cut.
    """

    def __init__(self, buffer: Any) -> None:
        self.buffer, self._holds_back = buffer, not is_stock(type(buffer).add)
        self._held: tuple[Transitions, list[int]] | None = None

    def begin_fragment(self, rollout: Rollout) -> None:
        if not self._held:
            mark_cut(self.buffer, rollout.starts)
            return
        row, cut = self._held
        for replica in np.flatnonzero(rollout.starts & ~row.dones).tolist():
            row.dones[replica] = row.infos[replica]["TimeLimit.truncated"] = True
            cut.append(replica)
        self.finish()

    def add(self, row: Transitions, cut: list[int], is_last: bool) -> None:
        """`cut` has the columns whose episode a fault has ended with this step."""
        # An episode that has ended cannot be cut. And an update may follow, which cannot sample an empty buffer.
        if is_last and self._holds_back and not row.dones.all() and self.buffer.size():
            self._held = row, cut
        else:
            self._write(row, cut)

    def finish(self) -> None:
        """Store what has been held back."""
        if self._held:
            held, self._held = self._held, None
            self._write(*held)

    def _write(self, row: Transitions, cut: list[int]) -> None:
        buffer = self.buffer
        buffer.add(*row)
        if isinstance(buffer, ReplayBuffer) and not buffer.handle_timeout_termination:
            # Its `add` leaves these alone, but sampling reads them.
            buffer.timeouts[buffer.pos - 1] = 0
            buffer.timeouts[buffer.pos - 1, cut] = 1


def mark_cut(buffer: Any, replicas: np.ndarray) -> None:
    """These replicas start a new episode. Where the newest stored step did not end one, it is a truncation."""
    if not (isinstance(buffer, ReplayBuffer) and buffer.size() and replicas.any()):
        return
    newest = buffer.pos - 1
    cut = replicas & (buffer.dones[newest] == 0)
    buffer.dones[newest, cut] = 1
    # Such a buffer overwrites the observation that a truncation would be bootstrapped from.
    buffer.timeouts[newest, cut] = not buffer.optimize_memory_usage
    for replica in np.flatnonzero(cut).tolist() if isinstance(buffer, HerReplayBuffer) else ():
        end_her_episode(buffer, replica)


def cut_all_episodes(buffer: Any) -> None:
    """Without timeouts, a step is left as it is unless rows are read across it."""
    if isinstance(buffer, ReplayBuffer):
        reads_across = buffer.optimize_memory_usage or isinstance(buffer, NStepReplayBuffer | HerReplayBuffer)
        if buffer.handle_timeout_termination or reads_across:
            mark_cut(buffer, np.ones(buffer.n_envs, bool))
