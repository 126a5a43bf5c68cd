"""`pace=even`: the same number of steps from every replica, all with the learner's current weights."""

import sys
import time
from collections.abc import Sequence

from ...workers.acting.fragments import Fragment
from ...workers.batches import each, take
from ...workers.policies.probing import ActingStyle
from .fragment_source import MAX_BLOCK, FragmentSource
from .rollout import Rollout


class EvenSource(FragmentSource):
    """A source whose replicas stand still except while it fetches."""

    def stop(self) -> None:
        """They already have."""

    def _acting_style(self) -> ActingStyle:
        return ActingStyle(min(len(self._pool.shards[0]), MAX_BLOCK), explores=True)

    def _fetch(self, steps: int, first_step: int, random_chances: Sequence[float] | None) -> Rollout:
        """Young statistics move a lot with each step, so no part of a fragment is longer than all before it."""
        parts, done = list[Rollout](), 0
        while done < steps:
            seen = self._start_statistics()
            end = min(steps, done + max((sys.maxsize if seen is None else seen) // self._model.n_envs, 1))
            parts.append(self._fetch_part(end - done, first_step + done, random_chances and random_chances[done:end]))
            done = end
        if len(parts) == 1:
            return parts[0]
        raw, seen = Fragment.merge([part.raw for part in parts]), Fragment.merge([part.seen for part in parts])
        return Rollout(raw.by_stream(), seen.by_stream(), self._model.n_envs)

    def _fetch_part(self, steps: int, first_step: int, random_chances: Sequence[float] | None) -> Rollout:
        request, start = self._request(steps, first_step, random_chances), time.perf_counter()
        raw, times, replica_seconds = self._pool.collect(request)
        self._stopwatch.add(times._asdict())
        self.record.add(time.perf_counter() - start, times, replica_seconds)
        # With the statistics that the workers had, which are only then brought up to date.
        rollout = Rollout(raw, self._as_seen(raw), self._model.n_envs)
        self._recent.add(each(lambda part: part.take(rollout.lasts, 0), raw.last_observations))
        if self._moving_statistics():
            after = take(rollout.raw_timeline, slice(1, None))
            self._add_to_statistics(each(lambda part: part.reshape(-1, *part.shape[2:]), after))
        return rollout
