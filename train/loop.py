"""The training loop."""

import contextlib
from collections.abc import Sequence

from .learners.learner import Learner
from .stopwatch import Stopwatch


class Hook:
    """Something that happens around the steps of the loop. Any of its methods may raise to end the job."""

    def before_training(self) -> None:
        pass

    def before_collecting(self) -> None:
        """The one point where all state agrees: every step so far is stored, and has been learned from."""

    def after_collecting(self) -> None:
        pass

    def after_updating(self) -> None:
        pass

    def after_training(self) -> None:
        pass

    def close(self) -> None:
        """However the loop has ended."""


def train_loop(learner: Learner, total_steps: int, hooks: Sequence[Hook], stopwatch: Stopwatch) -> None:
    """Collect and update in turns, until the model has `total_steps` or a callback stops it."""
    with contextlib.ExitStack() as closing:
        for hook in hooks:
            closing.callback(hook.close)
            hook.before_training()
        with stopwatch.timing("total"), learner.learning(total_steps):
            while learner.is_learning():
                for hook in hooks:
                    hook.before_collecting()
                learner.collect()
                for hook in hooks:
                    hook.after_collecting()
                with stopwatch.timing("updates"):
                    learner.update()
                for hook in hooks:
                    hook.after_updating()
        for hook in hooks:
            hook.after_training()
