"""The learner whose steps come from the workers, each replica at its own pace."""

from typing import Any

from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ...workers.batches import allocate
from ...workers.internals.sb3_internals import AlgorithmInternals
from ...workers.libraries import is_stock
from ...workers.policies.steps import is_recurrent
from .announcer import Announcer
from .fragment_source import FragmentSource
from .learner import Learner
from .off_policy import ReplayFiller
from .on_policy import RolloutFiller
from .policy_gradient import A2CUpdater, PPOUpdater
from .q_learning import DQNUpdater, SACUpdater, TD3Updater
from .recurrent import RecurrentUpdater
from .updater import TracedUpdater, Updater

# By the `train` that each is the twin of, so a subclass that does not override it gets the twin too.
TWINS: dict[Any, type[TracedUpdater]] = {
    PPO.train: PPOUpdater,
    A2C.train: A2CUpdater,
    DQN.train: DQNUpdater,
    SAC.train: SACUpdater,
    TD3.train: TD3Updater,
}


class FragmentLearner(Learner):
    """A learner that fills its model's buffer from fragments. The model keeps its class, and the rest of its code."""

    def __init__(
        self, model: Any, callbacks: list[BaseCallback], source: FragmentSource, announcer: Announcer, traced: bool
    ) -> None:
        super().__init__(model, callbacks)
        self.updater, self._source = updater_for(model, source.is_observed, traced), source
        if isinstance(model, OffPolicyAlgorithm):
            self._filler = ReplayFiller(model, source, announcer)
        else:
            self._filler = RolloutFiller(model, source, announcer, self.updater)
        # The workers hold the episodes, so SB3 has nothing to reset.
        AlgorithmInternals(model).last_observations = allocate(model.observation_space, model.n_envs)
        # A policy that the workers cannot act with is refused before anything is stored.
        source.weight_source.weights()

    def paths(self) -> dict[str, str]:
        return {"acting": self._source.weight_source.path, "updates": self.updater.path()}

    def after_training(self) -> None:
        self._filler.finish()


def updater_for(model: Any, may_be_changed: bool, traced: bool) -> Updater:
    train = type(model).train
    if (
        traced
        and is_recurrent(model.policy)
        and all(map(is_stock, (train, type(model.policy), type(model.rollout_buffer))))
    ):
        return RecurrentUpdater(model)
    twin = TWINS.get(train)
    if not (twin and traced):
        return Updater(model, may_be_changed, twin and "traced=false")
    updater = twin(model, may_be_changed)
    updater.start_tracing()
    return updater
