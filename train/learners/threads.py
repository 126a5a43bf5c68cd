"""How many threads an update gets."""

import contextlib
import os
from collections.abc import Iterator

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from threadpoolctl import threadpool_limits

from ...workers.graphs.large import HAS_AVX512
from ...workers.hosts.session import inside_ray_job

# In parameters times minibatch size: the work per update from which more threads pay.
THREADS_PAY = 2e7 if HAS_AVX512 else 1.5e7
# The same while the workers go on, and need the cores too.
THREADS_PAY_BESIDE_WORKERS = 5e7
MAX_THREADS = 8


@contextlib.contextmanager
def threads_for(model: BaseAlgorithm, beside_workers: bool) -> Iterator[None]:
    """Within it, torch has as many threads as suit the model's updates."""
    pays = work_per_update(model) >= (THREADS_PAY_BESIDE_WORKERS if beside_workers else THREADS_PAY)
    # NumPy gets the small products only, and its idle threads would spin.
    with torch_threads(most_threads() if pays else 1), threadpool_limits(1, "blas"):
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
    """An update may have the workers' cores. At an even pace they are idle meanwhile."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    # In a submitted job the variable is Ray's, not the user's.
    return min(count_cores(), max(int(limit), 1) if limit.isdecimal() and not inside_ray_job() else MAX_THREADS)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
