"""Fragments of segments of any lengths join up, and give SB3's arrays where the streams are equally long."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gymwire.train.sources.backlog import Backlog
from gymwire.train.sources.rollout import MixedRollout, Rollout
from gymwire.workers.acting.fragments import BEHAVIOUR, Episode, Fragment, Segment

# What each step of a stream leads to.
EVENTS = st.sampled_from([None, None, None, "terminated", "truncated", "cut"])


def fragment_of(streams, spans):
    """Stream s sees 1000 s + 2 t before its step t, and one more as the last observation of an episode."""
    segments, seen, last = [], [], []
    for stream, (events, (first, end)) in enumerate(zip(streams, spans, strict=True)):
        opened = first
        for step in range(first, end + 1):
            # A cut shows only when the next step is tried.
            ending = "paused" if step == end else events[step] if step + 1 < end or events[step] != "cut" else None
            if ending:
                closed = min(step + 1, end)
                segments.append(Segment(stream, closed - opened, not opened or bool(events[opened - 1]), ending))
                is_new = ending == "paused" and events[end - 1] != "cut"
                last.append(1000 * stream + 2 * closed - (not is_new))
                opened = closed
        seen += [1000 * stream + 2 * step for step in range(first, end)]
    seen, last = np.float32(seen), np.float32(last)
    infos = [{"seen": value} for value in seen]
    return Fragment(segments, [], seen, seen[:, None] > 0, seen + 1, seen + 2, infos, last[:, None], last)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.lists(EVENTS, min_size=6, max_size=6), st.integers(1, 5)), min_size=1, max_size=3))
def test_a_fragment_that_each_stream_splits_anywhere_joins_up_to_the_whole(drawn):
    streams = [[*events[:-1], None] for events, _ in drawn]
    earlier = fragment_of(streams, [(0, at) for _, at in drawn])
    joined = Fragment.merge([earlier, fragment_of(streams, [(at, 6) for _, at in drawn])]).by_stream()
    rollout = Rollout(joined, joined, len(streams))

    events = np.array(streams, object).T
    expected = np.float32(1000 * np.arange(len(streams)) + 2 * np.arange(7)[:, None])
    np.testing.assert_array_equal(rollout.raw_timeline, expected)
    np.testing.assert_array_equal(rollout.actions, expected[:-1] + 1)
    np.testing.assert_array_equal(rollout.rewards, expected[:-1] + 2)
    np.testing.assert_array_equal(rollout.dones, events.astype(bool))
    truncated = [[info["TimeLimit.truncated"] for info in rollout.infos(step)] for step in range(6)]
    np.testing.assert_array_equal(truncated, (events == "truncated") | (events == "cut"))
    np.testing.assert_array_equal(rollout.raw_successors, expected[1:] - rollout.dones)
    assert [[info["seen"] for info in rollout.infos(step)] for step in range(6)] == expected[:-1].tolist()
    assert rollout.starts.all()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.lists(EVENTS, min_size=1, max_size=12), min_size=2, max_size=3), st.integers(1, 3), st.randoms())
def test_steps_that_are_delivered_in_any_pieces_come_out_once_in_order_and_with_their_successors(streams, steps, rng):
    backlog, delivered, taken, columns = Backlog(), [0] * len(streams), [0] * len(streams), len(streams)
    for version in range(13):
        ends = [
            rng.randint(min(done + 1, len(events)), len(events))
            for done, events in zip(delivered, streams, strict=True)
        ]
        part = fragment_of([[*events, None] for events in streams], list(zip(delivered, ends, strict=True)))
        part.behaviour = np.array([(version, seen, 0) for seen in part.observations], BEHAVIOUR)
        part.episodes = [Episode(row, 0, seen) for row, seen in enumerate(part.observations)]
        part = part.pick(np.flatnonzero([segment.length for segment in part.segments]))
        backlog.add([part])
        delivered = ends
        while len(backlog) >= steps * columns:
            raw = backlog.take_oldest(steps * columns).split_before(np.arange(columns) * steps)
            rollout = MixedRollout(raw, raw, columns, np.ones(columns))
            for column, step in np.ndindex(columns, steps):
                stream = rollout.streams[step, column]
                seen, event = 1000 * stream + 2 * taken[stream], streams[stream][taken[stream]]
                taken[stream] += 1
                assert rollout.raw_timeline[step, column] == rollout.log_probs[step, column] == seen
                assert rollout.episodes[step][column].outcome == rollout.infos(step)[column]["seen"] == seen
                assert rollout.raw_successors[step, column] == seen + (1 if event else 2)
                # A cut is not known until the stream's next step is.
                assert rollout.dones[step, column] == bool(event) or event == "cut"
                is_followed = step == steps - 1 or rollout.raw_timeline[step + 1, column] == seen + 2
                assert rollout.breaks[step, column] or (is_followed and (not event or step == steps - 1))
    assert sum(taken) + len(backlog) == sum(map(len, streams))
