"""Sharing an evaluation's seeds out among the replicas."""

import math
import time
from collections.abc import Iterable, Sequence

from ...envs.errors import GymwireError
from .eval_episodes import EvalEpisode


class SeedDealer:
    """The dealer of seeds, round after round. Those that a replica leaves unplayed go to the others.

    Which replica plays a seed does not depend on the number of workers. Where clients come and go at `url`, all
    replicas are tried again and again, until none has played a seed for `patience_s`.
    """

    def __init__(self, seeds: Sequence[int], shards: Sequence[range], patience_s: float, url: str | None) -> None:
        self._unplayed, self._shards, self._patience_s = list(seeds), shards, patience_s if url else 0
        self._absent = f"No client at {url}" if url else "No replica"
        # By the index of each replica that has left none so far.
        self._hands: dict[int, list[int]] = {}
        self._gives_up_at = math.inf
        # In the order of their seeds.
        self.episodes: list[EvalEpisode] = []

    def deal(self) -> dict[int, tuple[dict[int, list[int]]]]:
        """For each worker, a call's own argument: its seeds by row. Empty once all have been played."""
        if not self._unplayed:
            return {}
        if not self._hands:
            if time.monotonic() >= self._gives_up_at:
                raise GymwireError(f"{self._absent} has made a step of the evaluation within env.patience_s.")
            self._gives_up_at = min(self._gives_up_at, time.monotonic() + self._patience_s)
            self._hands = {index: [] for shard in self._shards for index in shard}
        hands = self._hands = {index: self._unplayed[at :: len(self._hands)] for at, index in enumerate(self._hands)}
        return {
            number: ({row: hands[index] for row, index in enumerate(shard) if hands.get(index)},)
            for number, shard in enumerate(self._shards)
        }

    def take(self, by_worker: Iterable[list[EvalEpisode]]) -> None:
        self.episodes += (episode for episodes in by_worker for episode in episodes)
        self.episodes.sort(key=lambda episode: episode.seed)
        played = {episode.seed for episode in self.episodes}
        if played.intersection(self._unplayed):
            self._gives_up_at = time.monotonic() + self._patience_s
        self._unplayed = [seed for seed in self._unplayed if seed not in played]
        self._hands = {index: hand for index, hand in self._hands.items() if played.issuperset(hand)}
