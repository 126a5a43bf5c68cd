"""What the learner tells a new worker."""

from typing import NamedTuple

from ..envs.recipe import EnvRecipe
from ..envs.spaces.fitting import Layout


class Plan(NamedTuple):
    """What all the replicas of a worker have in common."""

    recipe: EnvRecipe
    # The run's seed, then whatever tells this worker from earlier ones with the same replicas.
    entropy: tuple[int, ...]
    # How the spaces are reshaped for SB3's policies. None leaves them as they are.
    layout: Layout | None = "stock"
    # A worker that takes over from another knows that the addresses are right.
    proven: bool = False
    render_mode: str | None = None

    def for_evaluation(self) -> "Plan":
        """A second Monitor would empty the file that the training's one is writing."""
        wrappers = list(self.recipe.wrappers)
        for at, each in enumerate(wrappers):
            if isinstance(each, dict) and "filename" in each and str(each.get("_target_")).endswith("Monitor"):
                wrappers[at] = each | {"filename": None}
        return self._replace(recipe=self.recipe.model_copy(update={"wrappers": wrappers}))
