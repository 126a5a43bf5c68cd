"""Worlds with many agents."""

import random

import gymnasium
import numpy as np
from peers import Canned, InProcess
from pettingzoo import ParallelEnv

from gymwire.envs import Connection, MultiAgentEnv
from gymwire.envs.examples.crowds import Ledgers
from gymwire.envs.examples.ledger import STEPS
from gymwire.envs.examples.simulator import LedgerWorld, has_ended


class CannedCrowd(MultiAgentEnv, InProcess):
    connection_class = Canned


class Traffic(Connection):
    """Ledgers whose agents come under new names, wait at random, and leave for good. It repeats from a seed."""

    queues_frames = False

    async def connect(self):
        self.rng = random.Random(0)

    def close(self):
        pass

    async def send(self, data):
        if data["action_type"] == "env.reset":
            if data["seed"] is not None:
                self.rng.seed(data["seed"])
            self.worlds, self.news, self.born = {}, {}, 0
        else:
            assert {each["agent"] for each in data["agents"]} == self.asked
        for action in data.get("agents", ()):
            self.news[action["agent"]] = self.worlds[action["agent"]].answer(action)
        if not self.born or (self.born < 12 and self.rng.random() < 0.3):
            name, self.born = f"=car {self.born}", self.born + 1
            self.worlds[name] = world = LedgerWorld()
            world.serials = iter([self.rng.randrange(2**23)])
            self.news[name] = world.answer({"action_type": "env.reset"})

    async def read(self):
        listed = {name: self.news.pop(name) for name in list(self.news) if self.born == 1 or self.rng.random() < 0.6}
        self.asked = {name for name, frame in listed.items() if not has_ended(frame)}
        return {"agents": [{"agent": name, **frame} for name, frame in listed.items()]}


class Cars(Ledgers):
    connection_class = Traffic


class PlainLedger(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, np.inf, (3,)), gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.entry = [int(self.np_random.integers(2**23)), 0, 0]
        return np.float32(self.entry), {"age": 0}

    def step(self, action):
        episode, step, _ = self.entry
        self.entry, is_over = [episode, step + 1, action], step + 1 == STEPS
        endings = is_over and episode % 2 == 0, is_over and episode % 2 == 1
        return np.float32(self.entry), action + step / 100, *endings, {"age": step + 1}


def vector(mode="NextStep", count=3):
    return gymnasium.vector.SyncVectorEnv([PlainLedger] * count, copy=False, autoreset_mode=mode)


class Race(ParallelEnv):
    """Agent n is paid 1 for each step, and leaves after n + 1 of them."""

    metadata, possible_agents = {}, [0, 1, 2]

    def __init__(self, odd_one=None):
        self.odd_one = odd_one

    def observation_space(self, agent):
        return gymnasium.spaces.Discrete(5)

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(2 + (agent == self.odd_one))

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        ended = {agent: agent < self.time for agent in actions}
        self.agents = [agent for agent in actions if not ended[agent]]
        same = (dict.fromkeys(actions, value) for value in (self.time, 1, False, {}))
        return next(same), next(same), ended, *same
