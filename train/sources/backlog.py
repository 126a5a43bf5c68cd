"""The steps that the workers have delivered, and that no rollout has taken yet."""

from collections.abc import Iterable

import numpy as np

from ...workers.acting.fragments import Fragment


class Backlog:
    """A queue of steps, in which those of older weights come first. Each replica's stay in their order."""

    def __init__(self) -> None:
        self._parts: list[Fragment] = []

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def add(self, fragments: Iterable[Fragment]) -> None:
        self._parts += filter(len, fragments)

    def take_oldest(self, count: int) -> Fragment:
        """This many steps, stream by stream."""
        whole, self._parts = Fragment.merge(self._parts), []
        if len(whole) == count:
            return whole.by_stream()
        assert whole.behaviour is not None
        is_taken = np.zeros(len(whole), bool)
        is_taken[np.argsort(whole.behaviour["version"], kind="stable")[:count]] = True
        whole = whole.split_before(np.flatnonzero(is_taken[1:] != is_taken[:-1]) + 1)
        is_taken = is_taken[whole.first_rows()]
        self._parts.append(whole.pick(np.flatnonzero(~is_taken)))
        return whole.by_stream(np.flatnonzero(is_taken).tolist())
