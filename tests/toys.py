"""Small envs, networks and callbacks that the tests name in their configs."""

import copy
import os
import random
import time

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch.utils.checkpoint import checkpoint

VECTOR, IMAGE = spaces.Box(-5, 5, (3,)), spaces.Box(0, 255, (36, 40, 3), np.uint8)
OBSERVED = {
    "vector": VECTOR,
    "index": spaces.Discrete(5),
    "counts": spaces.Box(0, 200, (3,), np.uint8),
    "tallies": spaces.Dict({"counts": spaces.Box(0, 200, (3,), np.int32), "gear": spaces.Discrete(3)}),
    "image": IMAGE,
    "dict": spaces.Dict({"camera": IMAGE, "state": VECTOR, "gear": spaces.Discrete(3)}),
    "parts": spaces.Dict({"state": VECTOR, "gears": spaces.MultiDiscrete([3, 2])}),
}
PLAYED = {
    "discrete": spaces.Discrete(3),
    "multi": spaces.MultiDiscrete([3, 2]),
    "binary": spaces.MultiBinary(3),
    "box": spaces.Box(np.float32([-1, 0]), np.float32([1, 4])),
}


class Dice(gymnasium.Env):
    """Seeded noise whose reward depends on the action. Episodes terminate by chance or are truncated at 6 steps."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, observed="vector", played="discrete", render_mode=None):
        self.observation_space, self.action_space = copy.deepcopy((OBSERVED[observed], PLAYED[played]))
        self.render_mode, self.seeds = render_mode, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.seeds.append(seed)
            self.observation_space.seed(seed)
        self.age = 0
        return self.observation_space.sample(), {"options": options}

    def step(self, action):
        assert action in self.action_space
        self.age += 1
        reward = float(np.sum(action) + self.np_random.normal())
        info = {"age": self.age, "is_success": reward > 1}
        return self.observation_space.sample(), reward, self.np_random.random() < 0.12, self.age == 6, info

    def render(self):
        return np.full((16, 16, 3), self.age, np.uint8)

    def add(self, first, second=0):
        return self.age + first + second


class Mimic(gymnasium.Env):
    """Pays up to 1 for each of 5 steps, for an action that matches the observation. Chance earns about half."""

    def __init__(self, continuous=False, scale=1.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.continuous, self.scale = continuous, scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._next(), {}

    def step(self, action):
        self.age += 1
        reward = 1 - abs(float(action[0]) - self.side / 2) if self.continuous else float(action == (self.side > 0))
        return self._next(), reward, self.age == 5, False, {}

    def _next(self):
        self.side = self.np_random.choice([-1, 1])
        return np.float32([(self.side + 3) * self.scale - 3])


class Breaks(Dice):
    """Misbehaves at its `at`-th step. With `once`, a file of that name makes it happen a single time."""

    def __init__(self, how, at=30, once=None):
        super().__init__()
        self.how, self.at, self.once, self.count = how, at, once, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.count += 1
        if self.count == self.at and not (self.once and os.path.exists(self.once)):
            if self.once:
                open(self.once, "w").close()
            match self.how:
                case "raise":
                    raise KeyError("a bug of the user's")
                case "drop":
                    raise ConnectionResetError("reset by the peer")
                case "hang":
                    time.sleep(600)
                case "die":
                    os._exit(1)
                case "poison":
                    observation[1] = np.nan
        return observation, reward, *rest


class KeepsSeeds(gymnasium.Wrapper):
    seeds = ()

    def reset(self, *, seed=None, options=None):
        self.seeds += () if seed is None else (seed,)
        return super().reset(seed=seed)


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


class Gated(Dice):
    """Dice on which only some actions are legal. `by` says how it tells: "method", "info" or "nested" in its info."""

    def __init__(self, observed="vector", played="discrete", render_mode=None, by="method"):
        super().__init__(observed, played, render_mode)
        self.by, self.sizes = by, {"discrete": [3], "multi": [3, 2], "binary": [2, 2, 2]}[played]
        if by == "method":
            self.action_masks = lambda: np.concatenate(self.legal)

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed, options=options)
        return observation, info | self._draw()

    def step(self, action):
        assert all(legal[pick] for legal, pick in zip(self.legal, np.ravel(action), strict=True)), "an illegal action"
        *outcome, info = super().step(action)
        return *outcome, info | self._draw()

    def _draw(self):
        self.legal = [self.np_random.permutation(size) <= self.np_random.integers(size) for size in self.sizes]
        masks = {"info": np.concatenate(self.legal).astype(np.int8), "nested": tuple(self.legal)}
        return {"action_mask": masks[self.by]} if self.by in masks else {}


class Recall(gymnasium.Env):
    """Shows a side once, and pays 1 for naming it `delay` steps later. Without memory that is a coin toss."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.age = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.side - 1, 0]), {}

    def step(self, action):
        self.age += 1
        is_over = self.age > self.delay
        return np.float32([0, self.age == self.delay]), float(is_over and action == self.side), is_over, False, {}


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
