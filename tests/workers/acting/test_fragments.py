"""Fragments of segments of any lengths join up, and give SB3's arrays where the streams are equally long."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gymwire.train.learners.rollout import Rollout
from gymwire.workers.acting.fragments import Fragment, Segment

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
    joined = earlier.then(fragment_of(streams, [(at, 6) for _, at in drawn]))
    rollout = Rollout(joined, joined, len(streams))

    events = np.array(streams, object).T
    expected = np.float32(1000 * np.arange(len(streams)) + 2 * np.arange(7)[:, None])
    np.testing.assert_array_equal(rollout.raw_timeline, expected)
    np.testing.assert_array_equal(rollout.actions, expected[:-1] + 1)
    np.testing.assert_array_equal(rollout.rewards, expected[:-1] + 2)
    np.testing.assert_array_equal(rollout.dones, events.astype(bool))
    np.testing.assert_array_equal(rollout.truncated, (events == "truncated") | (events == "cut"))
    np.testing.assert_array_equal(rollout.raw_successors(), expected[1:] - rollout.dones)
    assert [[info["seen"] for info in rollout.infos(step)] for step in range(6)] == expected[:-1].tolist()
    assert rollout.starts.all()
