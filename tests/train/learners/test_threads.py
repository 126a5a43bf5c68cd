"""Large updates take the cores that they may, and give way to other programs without changing a result."""

import contextlib
import os
import subprocess
import threading

import pytest
import torch
from support import wait_until

from gymwire.train.learners.threads import giving_way, most_threads

CORES = len(os.sched_getaffinity(0))


@pytest.mark.parametrize(("limit", "expected"), [("1", 1), ("", min(CORES, 8)), ("4096", CORES)])
def test_the_users_limit_on_threads_holds(limit, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert most_threads() == expected


@pytest.mark.slow
@pytest.mark.skipif(CORES < 2, reason="needs two cores")
def test_threads_give_way_on_crowded_cores_and_compute_the_same():
    torch.set_num_threads(2)
    numbers = torch.rand(2**22, generator=torch.Generator().manual_seed(0))
    alone = numbers.sum()

    def has_idle_team():
        assert numbers.sum() == alone and torch.get_num_threads() == 2
        return any("idle-team" in thread.name for thread in threading.enumerate())

    with contextlib.ExitStack() as stack, giving_way():
        for _ in range(2 * CORES):
            stack.callback(stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"])).kill)
        wait_until(has_idle_team, interval_s=0)
        for _ in range(20):
            has_idle_team()
    wait_until(lambda: not has_idle_team())
