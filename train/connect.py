"""From settings to running workers."""

import contextlib
import importlib
import sys
import threading

from ..envs.spaces.fitting import Layout
from ..workers.hosts import Learner
from ..workers.plan import Plan
from ..workers.pool import Pool
from ..workers.session import inside_ray_job, ray_session
from .config.job_config import JobConfig
from .config.settings import Settings
from .shipping import shipment
from .watch import Watch
from .worlds import safe_replicas


def join_ray(settings: Settings, stack: contextlib.ExitStack) -> None:
    if not settings.workers.count_for(settings.env.replicas):
        return
    # torch imports this with the first optimiser. It takes a second, and starting Ray is mostly waiting.
    preload = threading.Thread(target=importlib.import_module, args=["torch._dynamo"], daemon=True)
    if "torch" in sys.modules:
        preload.start()
    ships = settings.ray.address and not inside_ray_job()
    with shipment(settings) if ships else contextlib.nullcontext() as folder:
        stack.enter_context(ray_session(settings.ray.address, folder))
    if preload.ident:
        preload.join()


def open_pool(
    config: JobConfig,
    layout: Layout,
    watch: Watch,
    stack: contextlib.ExitStack,
    entropy: tuple[int, ...] = (),
    evaluates: bool = False,
) -> tuple[Pool, JobConfig]:
    """Workers whose replicas have a world each, for as long as the stack lasts.

    The config that comes with them has fewer replicas if nobody asked for more and the worlds cannot be told apart.
    """
    join_ray(config.settings, stack)
    # After Ray, which installs a SIGTERM handler of its own.
    stack.enter_context(watch.deferring_signals())

    def start(settings: Settings) -> Pool:
        plan = Plan(settings.env, (settings.seed, *entropy), layout)
        plan = plan.for_evaluation() if evaluates else plan
        pool = Pool(plan, settings.env.replicas, settings.workers, Learner(watch.listen, watch.check))
        return stack.enter_context(contextlib.closing(pool))

    pool = start(config.settings)
    replicas = safe_replicas(pool, config.settings, config.names_replicas)
    if replicas == pool.replicas:
        return pool, config
    pool.close()
    count = config.settings.workers.count
    config = config.with_values({"env.replicas": replicas, "workers.count": count and min(count, replicas)})
    return start(config.settings), config
