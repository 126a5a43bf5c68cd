"""What a job needs of its model, however that gets its steps."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback


class Learner:
    """An SB3 model that is being trained, with the user's callbacks."""

    def __init__(self, model: Any, callbacks: list[BaseCallback]) -> None:
        self.model, self.callbacks = model, callbacks

    def paths(self) -> dict[str, str]:
        """How the steps and the updates are computed, as `acting` and `updates`."""
        raise NotImplementedError

    def run_own_loop(self, total_steps: int, first_callback: BaseCallback) -> None:
        """The model's own `learn`, until it has this many steps in all."""
        callbacks = [first_callback, *self.callbacks]
        self.model.learn(total_steps - self.model.num_timesteps, callbacks, reset_num_timesteps=False)

    def after_step(self) -> None:
        """The model's own `learn` has taken a step."""

    def after_evaluation(self) -> None:
        """An evaluation may have borrowed the training envs, and cut their episodes."""

    def store_all_steps(self) -> None:
        """No more are coming."""
