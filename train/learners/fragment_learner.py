"""The learner whose steps come from the workers, each replica at its own pace."""

from typing import Any

from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ...envs.signatures import signature
from ...workers.batches import allocate
from ...workers.internals.sb3_internals import AlgorithmInternals
from ...workers.libraries import is_stock
from ...workers.policies.steps import is_recurrent
from ..sources.fragment_source import FragmentSource
from .announcer import Announcer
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
        self.updater, self.source = updater_for(model, source.is_observed, traced), source
        filler = ReplayFiller if isinstance(model, OffPolicyAlgorithm) else RolloutFiller
        self._filler = filler(self.model, source, announcer, self.updater)
        # The workers hold the episodes, so SB3 has nothing to reset.
        AlgorithmInternals(model).last_observations = allocate(model.observation_space, model.n_envs)
        # A policy that the workers cannot act with is refused before anything is stored.
        source.weight_source.weights()

    def paths(self) -> dict[str, str]:
        return {"acting": self.source.weight_source.path, "updates": self.updater.path()}

    def start(self, total_steps: int) -> None:
        """Begin as SB3's `learn` does. `collect` and `update` then take turns, until `finish`."""
        model = self.model
        self._callback = AlgorithmInternals(model).begin_learning(total_steps - model.num_timesteps, self.callbacks)
        self._log_interval = signature(model.learn).parameters["log_interval"].default
        given = {"total_timesteps": total_steps, "reset_num_timesteps": False, "progress_bar": False}
        given |= {"tb_log_name": type(model).__name__, "log_interval": self._log_interval}
        self._callback.on_training_start({"self": model, "callback": self._callback, **given}, {})

    def collect(self) -> bool:
        """Fill the buffer with one rollout. Returns False if a callback says stop."""
        return self._filler.collect(self._callback, self._log_interval)

    def update(self) -> None:
        self._filler.update()

    def finish(self) -> None:
        self.store_all_steps()
        self._callback.on_training_end()

    def store_all_steps(self) -> None:
        self.source.stop()
        self._filler.flush()


def updater_for(model: Any, may_be_changed: bool, traced: bool) -> Updater:
    train = type(model).train
    if train in TWINS and not traced:
        return Updater(model, reason="traced=false")
    if train in TWINS:
        updater = TWINS[train](model, may_be_changed)
        updater.start_tracing()
        return updater
    if traced and is_recurrent(model.policy):
        is_all_stock = is_stock(train) and is_stock(type(model.policy)) and is_stock(type(model.rollout_buffer))
        return RecurrentUpdater(model) if is_all_stock else Updater(model)
    return Updater(model)
