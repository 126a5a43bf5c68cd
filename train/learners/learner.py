"""An SB3 algorithm as two steps, collect and update, that a loop calls in turn."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

from greenlet import greenlet
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

Pause = Literal["before collecting", "before updating"]


class Learner:
    """A model that trains in turns of `collect` and `update`, within `learning`.

    The model's own `learn` does the work, so whatever a subclass adds to it happens. It runs in a greenlet, which
    hands control back where SB3 tells its callbacks that a rollout starts or has ended.
    """

    def __init__(self, model: BaseAlgorithm, callbacks: list[BaseCallback]) -> None:
        self.model: Any = model
        self._callbacks = [_Relay(self), *callbacks]
        self._learn, self._awaited = greenlet(), None

    @contextlib.contextmanager
    def learning(self, total_steps: int) -> Iterator[None]:
        """Until the model has this many steps in all, or a callback stops it."""
        steps = total_steps - self.model.num_timesteps
        self._learn = greenlet(lambda: self.model.learn(steps, self._callbacks, reset_num_timesteps=False))
        try:
            if steps > 0:
                self._awaited = "before collecting"
                self._learn.switch()
            yield
        finally:
            if self._learn:
                self._learn.throw()

    def is_learning(self) -> bool:
        return bool(self._learn)

    def collect(self) -> None:
        self._run_until("before updating")

    def update(self) -> None:
        self._run_until("before collecting")

    def paths(self) -> dict[str, str]:
        """How the steps and the updates are computed, as `acting` and `updates`."""
        raise NotImplementedError

    def after_evaluation(self) -> None:
        """An evaluation may have borrowed the training envs, and cut their episodes."""

    def after_step(self) -> None:
        """The model has told its callbacks of a step."""

    def after_training(self) -> None:
        """The model is about to tell its callbacks that training has ended."""

    def pause(self, where: Pause) -> None:
        """From within `learn`."""
        if where == self._awaited and self._learn.parent:
            self._learn.parent.switch()

    def _run_until(self, where: Pause) -> None:
        if self._learn:
            self._awaited = where
            self._learn.switch()


class _Relay(BaseCallback):
    """The callback through which a learner hears from its model."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self._learner = learner

    def _on_rollout_start(self) -> None:
        self._learner.pause("before collecting")

    def _on_step(self) -> bool:
        self._learner.after_step()
        return True

    def _on_rollout_end(self) -> None:
        self._learner.pause("before updating")

    def _on_training_end(self) -> None:
        self._learner.after_training()
