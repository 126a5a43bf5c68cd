"""From settings to running workers."""

import contextlib
import importlib
import sys
import threading

from ..workers.hosts import Learner
from ..workers.pool import Pool
from ..workers.replica import Plan
from ..workers.session import inside_ray_job, ray_session
from .config.settings import Settings
from .shipping import shipment
from .watch import Watch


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


def open_pool(settings: Settings, watch: Watch, stack: contextlib.ExitStack, entropy: tuple[int, ...] = ()) -> Pool:
    """Workers with their envs built, for as long as the stack lasts."""
    join_ray(settings, stack)
    # After Ray, which installs a SIGTERM handler of its own.
    stack.enter_context(watch.deferring_signals())
    plan = Plan(settings.env, (settings.seed, *entropy))
    pool = Pool(plan, settings.env.replicas, settings.workers, Learner(watch.listen, watch.check))
    return stack.enter_context(contextlib.closing(pool))
