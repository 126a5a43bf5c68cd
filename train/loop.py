"""The training loop."""

import contextlib
from collections.abc import Sequence

from stable_baselines3.common.callbacks import BaseCallback

from ..workers.libraries import is_stock
from .learners.fragment_learner import FragmentLearner
from .learners.learner import Learner
from .stopwatch import Stopwatch


class Hook:
    """Something that happens around the steps of the loop. Any of its methods may raise to end the job."""

    def before_training(self) -> None:
        pass

    def before_collecting(self) -> None:
        """Between an update and the next rollout: the one point where all state agrees."""

    def after_updating(self) -> None:
        pass

    def after_training(self) -> None:
        pass

    def close(self) -> None:
        """However the loop has ended."""


class Hooks(Hook):
    """Several hooks as one, in order."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._hooks = hooks

    def before_training(self) -> None:
        for hook in self._hooks:
            hook.before_training()

    def before_collecting(self) -> None:
        for hook in self._hooks:
            hook.before_collecting()

    def after_updating(self) -> None:
        for hook in self._hooks:
            hook.after_updating()

    def after_training(self) -> None:
        for hook in self._hooks:
            hook.after_training()

    def close(self) -> None:
        for hook in self._hooks:
            hook.close()


def train(learner: Learner, total_steps: int, hooks: Hook, stopwatch: Stopwatch) -> None:
    """Until the model has `total_steps`, or a callback stops it."""
    with contextlib.closing(hooks):
        hooks.before_training()
        if learner.model.num_timesteps < total_steps:
            with stopwatch.timing("total"):
                if isinstance(learner, FragmentLearner) and is_stock(type(learner.model).learn):
                    _loop(learner, total_steps, hooks, stopwatch)
                else:
                    _follow_own_loop(learner, total_steps, hooks, stopwatch)
        hooks.after_training()


def _loop(learner: FragmentLearner, total_steps: int, hooks: Hook, stopwatch: Stopwatch) -> None:
    learner.start(total_steps)
    while learner.model.num_timesteps < total_steps:
        hooks.before_collecting()
        if not learner.collect():
            break
        with stopwatch.timing("updates"):
            learner.update()
        hooks.after_updating()
    learner.finish()


def _follow_own_loop(learner: Learner, total_steps: int, hooks: Hook, stopwatch: Stopwatch) -> None:
    """For a class that brings its own `learn`, or collects in its own way. The hooks run at the same points."""
    with contextlib.ExitStack() as updating:

        class Follower(BaseCallback):
            """The callback through which the model's `learn` tells where it is."""

            def _on_rollout_start(self) -> None:
                updating.close()
                hooks.after_updating()
                hooks.before_collecting()

            def _on_step(self) -> bool:
                learner.after_step()
                return True

            def _on_rollout_end(self) -> None:
                updating.close()
                updating.enter_context(stopwatch.timing("updates"))

            def _on_training_end(self) -> None:
                learner.store_all_steps()

        learner.run_own_loop(total_steps, Follower())
    hooks.after_updating()
