"""Allowances never add up to more than the limit, and the advice follows from the times."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gymwire.train.sources.advice import PaceRecord, advise
from gymwire.train.sources.shares import Allowances, ReplicaWeights


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(1, 5), st.randoms(use_true_random=True))
def test_workers_of_any_speed_fill_every_rollout_and_never_begin_more_than_two(sizes, steps, rng):
    ends = np.cumsum(sizes)
    allowances = Allowances([range(end - size, end) for size, end in zip(sizes, ends, strict=True)])
    wanted, backlog, rollouts = steps * ends[-1], 0, 0
    # The first worker may hang. Each begins what it can under its old allowance, before it hears of the new one.
    speeds = [rng.choice([0, 1]) if len(sizes) > 1 else 1, *(rng.choice([0.2, 1]) for _ in sizes[1:])]
    begun, left = [0] * len(sizes), [0] * len(sizes)
    for _ in range(2000):
        deliveries = []
        for worker, given_now in enumerate(allowances.share_out(2 * wanted - backlog)):
            begun[worker] += rng.randint(0, left[worker])
            begun[worker] = max(begun[worker], rng.randint(0, given_now))
            left[worker] = max(given_now - begun[worker], 0)
            done = sum(rng.random() < speeds[worker] for _ in range(begun[worker]))
            begun[worker] -= done
            deliveries.append(SimpleNamespace(fragment=range(done), in_flight=begun[worker]))
        allowances.settle(deliveries)
        backlog += sum(len(delivery.fragment) for delivery in deliveries)
        assert backlog + sum(begun) + sum(left) <= 2 * wanted
        if backlog >= wanted:
            backlog, rollouts = backlog - wanted, rollouts + 1
        if rollouts == 5:
            return
    assert speeds[0] == 0 and begun[0] > sizes[0], "only more steps than a worker can have in flight may block"


@pytest.mark.parametrize("stalled", range(1, 8))
def test_stalled_workers_do_not_keep_the_last_rollouts_allowance_from_the_others(stalled):
    allowances, wanted, backlog = Allowances([range(at, at + 1) for at in range(8)]), 8, 0
    allowances.settle([SimpleNamespace(fragment=range(each), in_flight=0) for each in allowances.share_out(40)])
    for _ in range(40):
        given_now = allowances.share_out(wanted + 8 - backlog)
        counts = [0] * stalled + [min(each, 1) for each in given_now[stalled:]]
        allowances.settle([SimpleNamespace(fragment=range(n), in_flight=at < stalled) for at, n in enumerate(counts)])
        if (backlog := backlog + sum(counts)) >= wanted:
            break
    assert backlog >= wanted


def test_weights_make_up_for_a_slow_replica_within_a_bound():
    weights = ReplicaWeights(4)
    for _ in range(100):
        found = weights.after(np.repeat([0, 1, 2], [100, 100, 25]))
    assert found[2] / found[0] == pytest.approx(4, rel=0.05) and found[3] == 8


def test_advice_is_given_only_where_it_would_help():
    straggling = PaceRecord(4000, 39, 1, [10, 10, 10, 38])
    first, second = advise(straggling, 40, 4, 1, 2)
    assert "Replica 3 makes 26 steps/s, and the median one 100. With pace=free, expect up to 330 steps/s" in first
    assert "370 steps/s with env.replicas=16" in second
    assert "50% for the learner" in advise(PaceRecord(4000, 20, 1, [20] * 4), 40, 4, 1, 2)[0]
    assert not advise(PaceRecord(4000, 30, 30, [30] * 4), 40, 4, 2, 2)
    assert not advise(PaceRecord(4000, 2, 2), 40, 4, 1, 2)
