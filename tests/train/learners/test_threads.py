"""Large updates take the cores that they may, and give way to other programs."""

import os

import pytest
from support import Command

from gymwire.train.learners.threads import most_threads

CORES = len(os.sched_getaffinity(0))


@pytest.mark.parametrize(("limit", "expected"), [("1", 1), ("", min(CORES, 8)), ("4096", CORES)])
def test_the_users_limit_on_threads_holds(limit, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert most_threads() == expected


@pytest.mark.slow
def test_the_command_keeps_torchs_threads_from_spinning_for_long():
    with Command("run", "device=cuda:99", OMP_DISPLAY_ENV="verbose") as job:
        assert job.wait() == 1 and "GOMP_SPINCOUNT = '300'" in job.output
