"""Finding out whether two connections to the outside get a world each, as training assumes."""

import pickle
from typing import Any

from ...envs.errors import GymwireError
from ...workers.replica import Replica

STEPS = 10
# The second connection may take this long for a reply, or three times as long as the first one's slowest.
LEAST_TIMEOUT_S = 5


def check_isolation(first: Replica, slowest_s: float) -> str:
    """A seeded episode that repeats when it is played alone must also repeat beside another. Returns the verdict."""
    actions = [first.env.action_space.sample() for _ in range(2 * STEPS)]
    alone, again = (_play(first, actions[:STEPS], None, ()) for _ in range(2))
    recipe = first.plan.recipe
    timeout_s = min(max(LEAST_TIMEOUT_S, 3 * slowest_s), recipe.deadline_s())
    plan = first.plan._replace(recipe=recipe.model_copy(update={"timeout_s": timeout_s}))
    second = Replica(plan, 1, first.simulator, lambda _: None)
    try:
        beside = _play(first, actions[:STEPS], second, actions[STEPS:])
    finally:
        second.close()
    if alone != again:
        return "unknown, since an episode does not repeat from its seed"
    if beside != alone:
        raise GymwireError(
            "A second connection changed the first one's episode, so they share a world or a random generator. "
            "Give each its own, or set env.replicas=1."
        )
    return "yes"


def _play(replica: Replica, actions: list[Any], other: Replica | None, other_actions: Any) -> list[bytes]:
    """What the replica sees, while the other one, if any, takes turns with it."""
    replica.begin(seed=0)
    seen = []
    for at, action in enumerate(actions):
        if other:
            if other.observation is None:
                other.begin()
            if any(other.step(other_actions[at])[1:3]):
                other.observation = None
        reward, *endings, _ = replica.step(action)
        seen.append(pickle.dumps((replica.observation, reward, endings)))
        if any(endings):
            break
    return seen
