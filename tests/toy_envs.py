"""Small envs that the tests name in their configs. A worker that builds them need not import torch."""

import copy
import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces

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
