"""The threads of large updates, on cores that other processes may want too."""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from threadpoolctl import threadpool_limits

from ...workers.graphs.large import HAS_AVX512
from ...workers.hosts.session import inside_ray_job

# In parameters times minibatch size: the work per update from which more threads pay.
THREADS_PAY = 2e7 if HAS_AVX512 else 1.5e7
MAX_THREADS = 8
WINDOW_S = 0.5
# The cores are crowded if a thread has had to wait for one during this share of a window.
CROWDED = 0.25
LONGEST_PAUSE_S = 60


@contextlib.contextmanager
def threads_for(model: BaseAlgorithm) -> Iterator[None]:
    """Within it, torch has as many threads as suit the model's updates."""
    threads = most_threads() if work_per_update(model) >= THREADS_PAY else 1
    # NumPy gets the small products only, and its idle threads would spin.
    with torch_threads(threads), threadpool_limits(1, "blas"), giving_way():
        yield


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def work_per_update(model: BaseAlgorithm) -> float:
    """Roughly, multiplications per forward pass of a minibatch. A convolution uses each weight many times."""
    batch = getattr(model, "batch_size", None) or getattr(model, "n_steps", 1) * model.n_envs
    weights = sum(parameter.numel() * (100 if parameter.dim() > 2 else 1) for parameter in model.policy.parameters())
    return batch * weights


def most_threads() -> int:
    """The workers are idle during an update, so it may have their cores."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    # In a submitted job the variable is Ray's, not the user's.
    return min(_cores(), max(int(limit), 1) if limit.isdecimal() and not inside_ray_job() else MAX_THREADS)


@contextlib.contextmanager
def giving_way() -> Iterator[None]:
    """Within it, torch's threads sleep between operators whenever the cores are crowded.

    Normally they spin, which is faster on free cores and up to ten times slower on shared ones. GNU OpenMP stops
    spinning once it has more threads than cores, so a second, idle team is the switch. Using fewer threads would
    work too, but would change the last bits of the weights.
    """
    threads, is_over = torch.get_num_threads(), threading.Event()

    def start_team() -> None:
        torch.set_num_threads(_cores() - threads + 2)
        torch.ones(2**17)
        torch.set_num_threads(threads)

    def watch() -> None:
        pause_s, before = 1, _waits()
        while not is_over.wait(WINDOW_S):
            after = _waits()
            if any(after.get(thread, 0) - waited > CROWDED * WINDOW_S for thread, waited in before.items()):
                # The team lasts as long as the thread that started it.
                with ThreadPoolExecutor(1, "gymwire-idle-team") as leader:
                    leader.submit(start_team)
                    is_over.wait(pause_s)
                pause_s, before = min(3 * pause_s, LONGEST_PAUSE_S), _waits()
            else:
                pause_s, before = 1, after

    if threads > 1:
        threading.Thread(target=watch, name="gymwire-cores", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _waits() -> dict[Path, float]:
    """The seconds that each of our threads has spent waiting for a core."""
    waits = {}
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            waits[thread] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return waits
