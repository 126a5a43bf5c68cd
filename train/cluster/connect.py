"""From settings to running workers."""

import contextlib
import sys
import threading

from ...envs.adapters.fitting import Layout
from ...workers.hosts.base import PoolListener
from ...workers.hosts.session import inside_ray_job, ray_session
from ...workers.pool import Pool
from ...workers.worlds.spec import ReplicaSpec
from ..config.job_config import JobConfig
from ..config.settings import Settings
from ..runs.logs.fault_log import FaultLog
from ..signals import StopSignals
from .shipping import shipment
from .worlds import safe_replicas


def join_ray(settings: Settings, stack: contextlib.ExitStack) -> None:
    if not settings.workers.count_for(settings.env.replicas):
        return
    preload = None
    if "torch" in sys.modules:
        from ...workers.internals.torch_internals import import_what_optimisers_need

        # Starting Ray is mostly waiting.
        preload = threading.Thread(target=import_what_optimisers_need, daemon=True)
        preload.start()
    ships = settings.ray.address and not inside_ray_job()
    with shipment(settings) if ships else contextlib.nullcontext() as folder:
        stack.enter_context(ray_session(settings.ray.address, folder))
    if preload:
        preload.join()


def open_pool(
    config: JobConfig,
    layout: Layout,
    faults: FaultLog,
    signals: StopSignals,
    stack: contextlib.ExitStack,
    is_masked: bool,
    entropy: tuple[int, ...] = (),
    evaluates: bool = False,
) -> tuple[Pool, JobConfig]:
    """Workers whose replicas have a world each, for as long as the stack lasts.

    The config that comes with them has fewer replicas if nobody asked for more and the worlds cannot be told apart.
    """
    join_ray(config.settings, stack)
    # After Ray, which installs a SIGTERM handler of its own.
    stack.enter_context(signals.deferred())

    def start(settings: Settings) -> Pool:
        spec = ReplicaSpec(settings.env, (settings.seed, *entropy), layout, is_masked=is_masked)
        spec = spec.for_evaluation() if evaluates else spec
        pool = Pool(spec, settings.env.replicas, settings.workers, PoolListener(faults.listen, signals.check))
        return stack.enter_context(contextlib.closing(pool))

    pool = start(config.settings)
    replicas = safe_replicas(pool, config.settings, config.names_replicas)
    if replicas == pool.replicas:
        return pool, config
    pool.close()
    count = config.settings.workers.count
    config = config.with_values({"env.replicas": replicas, "workers.count": count and min(count, replicas)})
    return start(config.settings), config
