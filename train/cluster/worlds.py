"""Making sure that each replica has a world of its own, and choosing where evaluation may run."""

import logging
from collections import Counter

from ...envs.errors import GymwireError
from ...workers.pool import Pool
from ...workers.worlds.isolation import WorldVerdict
from ..config.settings import Settings

SHARED_WORLD = (
    "The replicas share a world: what one of them sees depends on what the others do. Set env.replicas=1, or give "
    "each a world of its own, as env.launch_per=replica or an address for each does."
)
SHARED_PROCESS = (
    "The replicas share a world: what one env sees depends on what the others in its process do. Set env.replicas=1, "
    "or give each a process of its own with as many workers.count as env.replicas."
)

log = logging.getLogger(__name__)


def safe_replicas(pool: Pool, settings: Settings, were_asked_for: bool) -> int:
    """How many replicas to run with. Raises if the pool's replicas share a world."""
    env = settings.env
    if pool.replicas == 1 or env.has_own_simulators() or env.listens():
        return pool.replicas
    if getattr(env.connection_class(), "has_one_world", False):
        distinct = _count_distinct(pool.addresses(whole=True))
        if were_asked_for and distinct < pool.replicas:
            raise GymwireError(SHARED_WORLD)
        return distinct
    verdict, is_connected = WorldVerdict.REAL_TIME if env.period_s else pool.judge_worlds(), pool.is_connected()
    if verdict is WorldVerdict.SHARED:
        raise GymwireError(SHARED_WORLD if is_connected else SHARED_PROCESS)
    distinct = _count_distinct(pool.addresses(whole=False))
    if verdict is WorldVerdict.SEPARATE or not is_connected or distinct == pool.replicas:
        return pool.replicas
    doubt = f"Whether each connection gets a world of its own is {verdict.value}."
    if not were_asked_for:
        log.info(f"{doubt} Going on with env.replicas={distinct}. For more, set env.replicas={pool.replicas}.")
        return distinct
    if verdict is WorldVerdict.DISTURBED:
        log.warning(f"{doubt} If they share one, this run is nonsense: set env.replicas={distinct}.")
    return pool.replicas


def evaluation_borrows(pool: Pool, settings: Settings, during_training: bool) -> bool:
    """Whether evaluation must use the training connections, since nothing shows that a second would get a new world."""
    env = settings.env
    # No second client is to be had, or the first would be left without actions meanwhile.
    if env.period_s or (env.listens() and not env.has_own_simulators()):
        return True
    if settings.eval.borrow is not None:
        return settings.eval.borrow
    if pool.is_connected():
        is_alone = min(Counter(pool.addresses(whole=True)).values()) == 1
        # Nothing could end such an env's wait on a server that is full.
        may_hang = not (settings.env.typed_class() or settings.env.is_threaded())
        return pool.replicas == 1 or may_hang or (is_alone and not settings.env.has_own_simulators())
    # The final evaluation closes such envs first.
    is_alone = min(map(len, pool.shards)) == 1
    return is_alone and during_training and pool.judge_process() is WorldVerdict.SHARED


def _count_distinct(addresses: list[str]) -> int:
    """How many there are before the first repeat."""
    first_at: dict[str, int] = {}
    return next((at for at, address in enumerate(addresses) if first_at.setdefault(address, at) != at), len(addresses))
