"""Gymnasium envs, sound and broken, that tests name as `plain_envs:Name`."""

import json
import socket
import threading
import time

import gymnasium
import numpy as np
from gymnasium import spaces

SPACES = {
    "box": spaces.Box(-2, 3, (2, 2), np.float64),
    "scalar_box": spaces.Box(0, 1, ()),
    "whole_box": spaces.Box(-2, 3, (2,), np.int64),
    "flat_box": spaces.Box(np.float32([0, 1]), np.float32([1, 1])),
    "icon": spaces.Box(0, 255, (2, 2, 3), np.uint8),
    "discrete": spaces.Discrete(3),
    "discrete_start": spaces.Discrete(3, start=-5),
    "multi_binary": spaces.MultiBinary(3),
    "multi_binary_grid": spaces.MultiBinary([2, 2]),
    "multi_discrete": spaces.MultiDiscrete([5, 2]),
    "multi_discrete_grid": spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[1, -1], [0, 7]]),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,)), spaces.MultiBinary(2)]),
    "dict": spaces.Dict({"a": spaces.Discrete(2), "b": spaces.MultiDiscrete([2, 3])}),
    "odd_keys": spaces.Dict({"keys": spaces.Discrete(2), "a.b": spaces.Box(0, 1, (1,)), "温度": spaces.Discrete(2)}),
    "nested": spaces.Dict(a=spaces.Dict(b=spaces.Tuple([spaces.Discrete(3, start=1)])), c=spaces.Box(4, 5, (1,))),
    "image": spaces.Box(0, 255, (64, 64, 3), np.uint8),
    "nested_image": spaces.Tuple([spaces.Box(0, 255, (3, 36, 36), np.uint8), spaces.Discrete(2)]),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
    "text": spaces.Text(5),
}


class AnySpace(gymnasium.Env):
    """Fails on an action from outside its space."""

    def __init__(self, observed="box", played="discrete"):
        self.observation_space, self.action_space = SPACES[observed], SPACES[played]

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space, action
        self.steps += 1
        return self.observation_space.sample(), 1.0, False, self.steps == 5, {}


class Walk(gymnasium.Env):
    """Never ends by itself."""

    observation_space, action_space = spaces.Box(-1e4, 1e4, (1,)), spaces.Discrete(2)

    def __init__(self, reuse=False, flaw=None):
        self.place, self.reuse, self.flaw = np.zeros(1, np.float32), reuse, flaw

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[:] = self.np_random.uniform(-1, 1)
        return self.seen(), {}

    def step(self, action):
        self.place += action - 0.5
        if self.flaw == "slow":
            time.sleep(0.01)
        if self.flaw == "raises":
            raise KeyError("gear")
        return self.seen(), np.nan if self.flaw == "nan_reward" else 1.0, False, False, {}

    def seen(self):
        flawed = {"nan_place": self.place * np.nan, "outside": self.place + 1e5, "shape": np.zeros(3)}
        return flawed.get(self.flaw, self.place if self.reuse else self.place.copy())


class Meeting(Walk):
    """A step returns only when four replicas are inside one, each on the thread that built it."""

    barrier = threading.Barrier(4)

    def __init__(self):
        super().__init__()
        self.thread = threading.current_thread()

    def step(self, action):
        assert threading.current_thread() is self.thread
        self.barrier.wait(20)
        return super().step(action)


class Dialling(Walk):
    """Asks a simulator for each reward, over a blocking socket."""

    def __init__(self, port):
        super().__init__()
        with socket.create_connection(("127.0.0.1", port)) as connection:
            self.line = connection.makefile("rwb", 0)

    def step(self, action):
        self.line.write(b"\n")
        return self.seen(), json.loads(self.line.readline())["reward"], False, False, {}

    def close(self):
        self.line.close()


class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward
