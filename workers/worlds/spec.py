"""What the learner tells a new worker."""

from typing import NamedTuple

from ...envs.adapters.fitting import Layout
from ...envs.recipe import EnvRecipe


class ReplicaSpec(NamedTuple):
    """What all the replicas of a worker have in common."""

    recipe: EnvRecipe
    # The run's seed, then whatever tells this worker from earlier ones with the same replicas.
    entropy: tuple[int, ...]
    # How the spaces are reshaped for SB3's policies. None leaves them as they are.
    layout: Layout | None = "stock"
    # A worker that takes over from another knows that the addresses are right.
    proven: bool = False
    render_mode: str | None = None
    # Whether the policy keeps to the env's mask, so that no other action may be sent for any purpose.
    is_masked: bool = False
    # How many the whole run has.
    replicas: int = 1

    def for_evaluation(self) -> ReplicaSpec:
        return self._replace(recipe=self.recipe.for_evaluation())
