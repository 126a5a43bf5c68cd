"""What the workers hand to the learner: segments of real steps, gathered into a fragment."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..batches import Batch, each, join, take
from ..worlds.scores import Outcome
from .actor import Weights

# "cut" is by a fault. After "paused" the episode goes on, unless the stream's next segment starts another.
Ending = Literal["terminated", "truncated", "cut", "paused"]
# The version of the weights that chose an action. Then, if the actor gives them, its log-probability and the value.
BEHAVIOUR = np.dtype([("version", np.int64), ("log_prob", np.float32), ("value", np.float32)])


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


class Segment(NamedTuple):
    """Consecutive real steps of one stream, within one episode as the algorithm sees it.

    A stream's number is its replica's, plus the number of replicas for each seat before its own in a crowd.
    """

    stream: int
    length: int
    starts_episode: bool
    ending: Ending
    # The last step's `info["is_success"]`.
    success: bool | None = None


class Episode(NamedTuple):
    """An episode of the env's own that ended by itself, with this row of a fragment."""

    row: int
    replica: int
    outcome: Outcome


@dataclass
class Fragment:
    """Segments of any lengths. Those of one stream are in the order in which they happened.

    With `pace=even`, each stream ends with a paused segment. After an ending that one has no steps, and only brings
    the new episode's first observation.
    """

    segments: list[Segment]
    episodes: list[Episode]
    # A row for each step of each segment, in their order. `infos` is empty unless they were asked for.
    observations: Batch
    masks: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    infos: list[dict[str, Any]]
    # A row for each segment: the policy's recurrent state before it (`pace=even`), and the observation after it.
    first_states: np.ndarray
    last_observations: Batch
    # The `BEHAVIOUR` of each step. None with `pace=even`, unless the actor gives values.
    behaviour: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rewards)

    @staticmethod
    def merge(parts: Sequence[Fragment]) -> Fragment:
        """One after another."""
        if len(parts) == 1:
            return parts[0]
        whole = Fragment(*map(_concatenated, zip(*(vars(part).values() for part in parts), strict=True)))
        offsets = zip(parts, itertools.accumulate(map(len, parts), initial=0), strict=False)
        whole.episodes = [one._replace(row=offset + one.row) for part, offset in offsets for one in part.episodes]
        return whole

    def streams(self) -> np.ndarray:
        """The stream of each step."""
        return np.repeat([segment.stream for segment in self.segments], self._lengths())

    def episode_starts(self) -> np.ndarray:
        """Whether each step is the first of an episode."""
        starts, lengths = np.zeros(len(self), bool), self._lengths()
        starts[self.first_rows()[lengths > 0]] = [segment.starts_episode for segment in self.segments if segment.length]
        return starts

    def first_rows(self) -> np.ndarray:
        """The row at which each segment begins."""
        lengths = self._lengths()
        return lengths.cumsum() - lengths

    def split_before(self, rows: np.ndarray) -> Fragment:
        """The same steps, with a segment beginning at each of these rows, which are in order."""
        firsts = self.first_rows()
        rows = rows[firsts[firsts.searchsorted(rows, "right") - 1] != rows]
        if not len(rows):
            return self
        numbers, segments = firsts.searchsorted(rows, "right") - 1, list(self.segments)
        # From the back, so that what is left to split keeps its number and its first row.
        for number, length in zip(numbers[::-1].tolist(), (rows - firsts[numbers])[::-1].tolist(), strict=True):
            stream, whole, starts_episode, *ending = segments[number]
            halves = Segment(stream, length, starts_episode, "paused"), Segment(stream, whole - length, False, *ending)
            segments[number : number + 1] = halves
        return dataclasses.replace(
            self,
            segments=segments,
            first_states=np.insert(self.first_states, numbers + 1, 0, axis=0),
            last_observations=each(
                lambda lasts, steps: np.insert(lasts, numbers, steps[rows], axis=0),
                self.last_observations,
                self.observations,
            ),
        )

    def pick(self, numbers: np.ndarray) -> Fragment:
        """These segments, in this order."""
        lengths = self._lengths()[numbers]
        rows = np.arange(lengths.sum()) + np.repeat(self.first_rows()[numbers] - (lengths.cumsum() - lengths), lengths)
        new_rows = np.full(len(self), -1)
        new_rows[rows] = np.arange(len(rows))
        return Fragment(
            segments=[self.segments[number] for number in numbers.tolist()],
            episodes=[one._replace(row=row) for one in self.episodes if (row := new_rows.item(one.row)) >= 0],
            observations=take(self.observations, rows),
            masks=self.masks[rows],
            actions=self.actions[rows],
            rewards=self.rewards[rows],
            infos=self.infos and [self.infos[row] for row in rows.tolist()],
            first_states=self.first_states[numbers],
            last_observations=take(self.last_observations, numbers),
            behaviour=None if self.behaviour is None else self.behaviour[rows],
        )

    def by_stream(self, numbers: Iterable[int] | None = None) -> Fragment:
        """These segments or all, stream by stream. One that was paused is cut if the next starts another episode."""
        numbers = range(len(self.segments)) if numbers is None else numbers
        whole = self.pick(np.array(sorted(numbers, key=lambda number: self.segments[number].stream)))
        for number, (this, following) in enumerate(itertools.pairwise(whole.segments)):
            if this.ending == "paused" and this.length and following.starts_episode and this.stream == following.stream:
                whole.segments[number] = this._replace(ending="cut")
        return whole

    def _lengths(self) -> np.ndarray:
        return np.array([segment.length for segment in self.segments], np.intp)


def _concatenated(parts: Sequence[Any]) -> Any:
    if parts[0] is None:
        return None
    return [item for part in parts for item in part] if isinstance(parts[0], list) else join(list(parts))
