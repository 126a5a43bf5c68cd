"""An algorithm's updates: its own `train`, or a twin of it that can be recorded."""

from typing import Any

import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm

from ...workers.internals.sb3_internals import AlgorithmInternals, replace_methods
from ...workers.libraries import is_stock
from ...workers.policies.probing import has_only_stock_layers
from .optimizers import flat_class
from .tracing import Tracer

# A recording costs as much as dozens of updates, so a policy that keeps being changed goes without.
MAX_RECORDINGS = 10


class Updater:
    """The algorithm's own `train`."""

    def __init__(self, model: BaseAlgorithm, reason: str | None = None) -> None:
        self.model: Any = model
        self.internals = AlgorithmInternals(model)
        # Why the algorithm's own `train` is used, where a twin might have been.
        self._reason = reason
        # A layer of the user's may change itself, as when it is switched to training.
        self._has_own_layers = not has_only_stock_layers(model.policy)
        replace_methods(model, train=self._train_if_possible)

    def path(self) -> str:
        """How the updates are computed, and why."""
        return f"SB3's own ({self._reason})" if self._reason else "the algorithm's own"

    def current_tracer(self) -> Tracer | None:
        return None

    def stop_training_mode(self) -> None:
        """As SB3 does before a rollout. Switching is slow, and a replay leaves the mode as it is."""
        if self._has_own_layers or self.model.policy.training:
            self.model.policy.set_training_mode(False)

    def train(self, *arguments: Any, **keywords: Any) -> None:
        type(self.model).train(self.model, *arguments, **keywords)

    def _train_if_possible(self, *arguments: Any, **keywords: Any) -> None:
        buffer = getattr(self.model, "replay_buffer", None)
        # HER samples whole episodes only, and with many replicas the first may end long after `learning_starts`.
        if isinstance(buffer, HerReplayBuffer) and not buffer.ep_length[: buffer.size()].any():
            return
        # With `pace=free`, a buffer may get its first steps late too.
        if buffer is None or buffer.size():
            self.train(*arguments, **keywords)


class TracedUpdater(Updater):
    """A twin of a stock `train`, which follows it step by step and is tested against it.

    `may_be_changed` says that code of the user's runs between two updates.
    """

    def __init__(self, model: BaseAlgorithm, may_be_changed: bool) -> None:
        super().__init__(model)
        self._may_be_changed = may_be_changed or self._has_own_layers
        # None while the algorithm's own `train` is used.
        self.tracer: Any = None
        self._recordings_begun = 0

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.model.policy.optimizer]

    def train_traced(self, *arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError

    def path(self) -> str:
        if not self.tracer:
            return super().path()
        return f"torch ({self.tracer.obstacle})" if self.tracer.obstacle else "traced"

    def train(self, *arguments: Any, **keywords: Any) -> None:
        if self.tracer and self._has_own_layers:
            self.model.policy.set_training_mode(True)
        train = self.train_traced if self.current_tracer() else super().train
        train(*arguments, **keywords)

    def current_tracer(self) -> Tracer | None:
        """A callback may have changed the policy or an optimiser since the last call."""
        if self.tracer and self._may_be_changed and not self.tracer.stands_for(self.optimizers()):
            self.start_tracing()
        return self.tracer

    def start_tracing(self) -> None:
        model, optimizers, obstacle = self.model, self.optimizers(), None
        self._has_own_layers = not has_only_stock_layers(model.policy)
        trained = [parameter for optimizer in optimizers for parameter in optimizer.param_groups[0]["params"]]
        self.tracer, self._recordings_begun = None, self._recordings_begun + 1
        if any(parameter.dim() > 2 for parameter in trained):
            obstacle = "the network has convolutions"
        elif any(len({float(state["step"]) for state in each.state.values() if state}) > 1 for each in optimizers):
            obstacle = "some parameters have missed updates"
        elif self._recordings_begun > MAX_RECORDINGS:
            obstacle = "a callback keeps changing the policy"
        if model.device.type != "cpu":
            self._reason = "the learner is not on the CPU"
        elif not is_stock(type(getattr(model, "rollout_buffer", None) or model.replay_buffer)):
            self._reason = "the buffer is of another class"
        elif not all(map(flat_class, optimizers)):
            self._reason = "the optimiser is not plain Adam or RMSprop over all the parameters"
        elif len(set(trained)) < len(trained):
            self._reason = "two optimisers share parameters"
        else:
            self.tracer = Tracer(model.policy, optimizers, obstacle)
