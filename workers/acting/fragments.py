"""What the workers hand to the learner: segments of real steps, gathered into a fragment."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..batches import Batch, join, take
from ..worlds.scores import Outcome
from .actor import Weights

# "cut" is by a fault. After "paused" the episode goes on, unless the stream's next segment starts another.
Ending = Literal["terminated", "truncated", "cut", "paused"]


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
    """Consecutive real steps of one stream, within one episode as the algorithm sees it."""

    stream: int
    length: int
    starts_episode: bool
    ending: Ending
    # The last step's `info["is_success"]`.
    success: bool | None = None


class Episode(NamedTuple):
    """An episode of the env's own that ended by itself, at this step of its stream's part of a fragment."""

    step: int
    stream: int
    outcome: Outcome


@dataclass
class Fragment:
    """Segments of any lengths, stream by stream and in the order in which they happened.

    Each stream ends with a paused segment. After an ending that one has no steps, and only brings the new episode's
    first observation.
    """

    segments: list[Segment]
    episodes: list[Episode]
    # A row for each step of each segment, in their order. `infos` is empty unless they were asked for.
    observations: Batch
    masks: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    infos: list[dict[str, Any]]
    # A row for each segment: the policy's recurrent state before it, and the observation after it.
    first_states: np.ndarray
    last_observations: Batch

    @staticmethod
    def merge(parts: Sequence["Fragment"]) -> "Fragment":
        """One after another. Their streams must be in that order too."""
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return Fragment(*map(_concatenated, columns))

    def streams(self) -> np.ndarray:
        """The stream of each step."""
        return _stream_of_each_step(self.segments)

    def then(self, later: "Fragment") -> "Fragment":
        """This fragment and the next one of the same streams, as one."""
        restarted = {each.stream: each.starts_episode for each in reversed(later.segments)}
        lasts = {each.stream: at for at, each in enumerate(self.segments)}
        both = Fragment.merge([self, later])
        for stream, at in lasts.items():
            if restarted[stream] and both.segments[at].length:
                both.segments[at] = both.segments[at]._replace(ending="cut")
        steps = Counter(_stream_of_each_step(self.segments).tolist())
        episodes = self.episodes + [each._replace(step=steps[each.stream] + each.step) for each in later.episodes]

        by_segment = np.argsort([each.stream for each in both.segments], kind="stable")
        by_step = np.argsort(_stream_of_each_step(both.segments), kind="stable")
        return Fragment(
            segments=[both.segments[at] for at in by_segment],
            episodes=episodes,
            observations=take(both.observations, by_step),
            masks=both.masks[by_step],
            actions=both.actions[by_step],
            rewards=both.rewards[by_step],
            infos=both.infos and [both.infos[at] for at in by_step],
            first_states=both.first_states[by_segment],
            last_observations=take(both.last_observations, by_segment),
        )


def _stream_of_each_step(segments: list[Segment]) -> np.ndarray:
    return np.repeat([each.stream for each in segments], [each.length for each in segments])


def _concatenated(parts: Sequence[Any]) -> Any:
    return [item for part in parts for item in part] if isinstance(parts[0], list) else join(list(parts))
