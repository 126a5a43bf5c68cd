"""Small networks, algorithms and callbacks that the tests name in their configs."""

import copy
import random
import time

import numpy as np
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch.utils.checkpoint import checkpoint


class Spy(BaseCallback):
    """`Spy.last` is the newest one, with what it saw."""

    def __init__(self, stop_at=None, fail_at=None, pause_s=0):
        super().__init__()
        Spy.last, self.stop_at, self.fail_at = self, stop_at, fail_at
        self.pause_s = pause_s
        self.steps, self.rollouts, self.weights, self.schedule = [], [], [], []

    def _on_training_start(self):
        self.first = copy.deepcopy(self.model.get_parameters())
        if self.training_env.has_attr("seeds"):
            self.seeds = [seeds[-1] for seeds in self.training_env.get_attr("seeds") if seeds]

    def _on_rollout_start(self):
        self.weights.append(copy.deepcopy(self.model.policy.state_dict()))
        learning_rate = self.logger.name_to_value.get("train/learning_rate")
        rate = getattr(self.model, "exploration_rate", None)
        self.schedule.append((self.model.num_timesteps, self.model._n_updates, rate, learning_rate))
        if self.fail_at is not None and self.model.num_timesteps >= self.fail_at:
            raise RuntimeError("a bug in a callback")

    def _on_step(self):
        names = ("rewards", "dones", "infos", "new_obs", "actions", "buffer_actions", "clipped_actions", "action_masks")
        seen = {name: copy.deepcopy(self.locals[name]) for name in names if name in self.locals}
        filled = self.model.rollout_buffer.pos if "rollout_buffer" in self.locals else 0
        self.steps.append({**seen, "counts": (self.n_calls, self.num_timesteps, filled, self.model.policy.training)})
        return self.stop_at is None or self.num_timesteps < self.stop_at

    def _on_rollout_end(self):
        time.sleep(self.pause_s)
        self.rollouts.append(copy.deepcopy(getattr(self.model, "rollout_buffer", None)))


def spy(**arguments):
    return "callbacks=[{" + ",".join(["_target_:toys.Spy", *(f"{k}:{v}" for k, v in arguments.items())]) + "}]"


class Unusual(BaseFeaturesExtractor):
    """Operators that have no NumPy kernel, buffers that change and random numbers."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        nn = torch.nn
        self.layers = nn.Sequential(
            nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(8)
        )

    def forward(self, observations):
        return self.layers(observations)


class Branching(BaseFeaturesExtractor):
    """Cannot be traced: it looks at its data in Python."""

    def __init__(self, observation_space, through_numpy=False):
        super().__init__(observation_space, observation_space.shape[0])
        self.through_numpy = through_numpy

    def forward(self, observations):
        if self.through_numpy:
            return torch.tensor(np.tanh(observations.numpy()))
        return observations.tanh() if observations.abs().max() < 1e6 else observations


class Quirky(BaseFeaturesExtractor):
    """One linear layer, used in a way that `quirk` names. Its code names nothing but torch."""

    turns = 0

    def __init__(self, observation_space, quirk=None):
        super().__init__(observation_space, 3)
        self.quirk, self.calls, self.history, self.layer = quirk, 0, [], torch.nn.Linear(3, 3)
        self.dropout = torch.nn.Dropout(0.1 if quirk == "dropout" else 0)
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        match self.quirk if self.training else None:
            case "counts":
                self.calls += 1
                x = x * min(self.calls / 10, 1)
            case "draws" if torch.rand(()) < 0.3:
                return x
            case "appends":
                self.history.append(len(x))
                x = x * (1 if len(self.history) < 20 else 0.5)
            case "reads a weight":
                x = x * float((1 + 100 * self.layer.bias.detach().numpy()[0]).clip(0.5, 2))
            case "assigns a buffer":
                self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            case "assigns a weight":
                self.layer.weight.data = self.layer.weight.data.renorm(2, 0, 0.5)
            case "lists a weight":
                x = x * torch.tensor([1 + 100 * each.detach() for each in self.layer.bias])
            case "counts from a default":
                self.turns += 1
                x = x * min(self.turns / 10, 1)
            case "skips" if x[0, 0] < 0:
                return x
            case "recomputes":
                return checkpoint(self.layer, x.clone().requires_grad_(), use_reentrant=True)
        if self.quirk == "undefined on zeros":
            x = x / x.abs().sum(1, keepdim=True)
        return self.dropout(self.layer(x - self.mean))


class Drawing(Quirky):
    """Draws from Python's generator, or from one of its own."""

    def __init__(self, observation_space, quirk=None):
        super().__init__(observation_space)
        self.rng = np.random.default_rng(0) if quirk == "draws alone" else None

    def forward(self, x):
        return super().forward(x * (0.5 if self.training and (self.rng or random).random() < 0.3 else 1))


class OwnPPO(PPO):
    """Collects in its own way, so it runs in lock-step."""

    def collect_rollouts(self, *arguments, **keywords):
        return super().collect_rollouts(*arguments, **keywords)


class OwnDQN(DQN):
    def _sample_action(self, *arguments):
        return super()._sample_action(*arguments)


class OwnRecurrentPPO(RecurrentPPO):
    def collect_rollouts(self, *arguments, **keywords):
        return super().collect_rollouts(*arguments, **keywords)


class OwnMaskablePPO(MaskablePPO):
    def collect_rollouts(self, *arguments, **keywords):
        return super().collect_rollouts(*arguments, **keywords)


class RandomFeatures(BaseFeaturesExtractor):
    """Keeps a random matrix where `kept` says, which is never a parameter or a buffer."""

    def __init__(self, space, kept="tensor", seeded=True):
        super().__init__(space, 16)
        matrix = torch.randn(2, 8) if seeded else torch.tensor(np.random.default_rng().normal(size=(2, 8))).float()
        self.kept = kept
        self.held = {
            "tensor": matrix,
            "array": matrix.numpy(),
            "nested": {"all": [(matrix,)]},
            "closure": lambda: matrix,
        }[kept]

    def forward(self, x):
        match self.kept:
            case "nested":
                matrix = self.held["all"][0][0]
            case "closure":
                matrix = self.held()
            case _:
                matrix = torch.as_tensor(self.held)
        return torch.cat([(2 * x @ matrix).sin(), (2 * x @ matrix).cos()], 1)


class Idle(BaseCallback):
    def _on_step(self):
        return True
