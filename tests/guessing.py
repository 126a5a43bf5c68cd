"""A guessing game that scores 20 when solved and 10 by chance: as a plain env, as a typed Env, and as its server."""

import contextlib
import json
import random
import socketserver
import threading
import time
from typing import ClassVar, Literal

import gymnasium
import numpy as np
from gymnasium import spaces

from gymwire.envs import Action, Env, Observe, TcpConnection

GUESS = "env.id=guessing:Guess"
# Enough to solve it.
LEARN = ("algo.n_steps=128", "algo.learning_rate=3e-3", "algo.gamma=0.5", "steps=6144")
# Enough to get through every part of a run.
BRIEFLY = ("algo.n_steps=32", "algo.batch_size=32", "algo.n_epochs=1", "steps=256", "eval.episodes=4")
NETWORK = "algo.policy_kwargs.features_extractor_class"


class Guess(gymnasium.Env):
    """Say whether the first number is above `middle`. It pays from its `pays_from`-th step on."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)

    def __init__(self, middle=0.0, spread=1.0, pay=1.0, pays_from=0):
        self.middle, self.spread, self.pay, self.pays_from, self.lifetime = middle, spread, pay, pays_from, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.draw(), {}

    def step(self, action):
        self.age, self.lifetime = self.age + 1, self.lifetime + 1
        self.was_right = bool(action == (self.numbers[0] > 0))
        return self.draw(), self.pay * self.was_right * (self.lifetime > self.pays_from), self.age == 20, False, {}

    def draw(self):
        self.numbers = self.np_random.uniform(-1, 1, 2)
        return np.float32(self.middle + self.spread * self.numbers)

    def multiply_pay(self, factor):
        self.pay *= factor


class Picture(Guess):
    """The same, shown as pixels that are all white or all black."""

    def __init__(self, shape=(7, 7, 3), key=None):
        super().__init__()
        self.pixels, self.key = spaces.Box(0, 255, tuple(shape), np.uint8), key
        self.observation_space = spaces.Dict({key: self.pixels}) if key else self.pixels

    def draw(self):
        picture = np.full(self.pixels.shape, 255 * (super().draw()[0] > 0), np.uint8)
        return {self.key: picture} if self.key else picture


class Lives(gymnasium.Wrapper):
    """Clips the reward, and ends an episode after every fifth step while the game goes on, as Atari's wrappers do."""

    held = None

    def reset(self, *, seed=None, options=None):
        if self.held is None:
            self.count = 0
            return self.env.reset(seed=seed, options=options)
        return self.held, {}

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.held, self.count = None if terminated or truncated else observation, self.count + 1
        return observation, float(np.sign(reward)), terminated or self.count % 5 == 0, truncated, info


class Bonus(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + 100


class Coin(Observe):
    observe_type: ClassVar[str] = "coin"
    side: Literal[0, 1]
    age: int


class Name(Action):
    action_type: ClassVar[str] = "name"
    side: Literal[0, 1]


class NameTheCoin(Env):
    REGISTER_OBSERVES, REGISTER_ACTIONS, connection_class = [Coin], [Name], TcpConnection


class Table:
    def __init__(self, rng):
        self.rng, self.age, self.side = rng, 0, 0

    def answer(self, request, follows_seeds=True):
        if request["action_type"] == "env.reset":
            if request["seed"] is not None and follows_seeds:
                self.rng.seed(request["seed"])
            self.age, outcome = 0, {}
        else:
            self.age += 1
            outcome = {"reward": float(request["side"] == self.side), "terminated": self.age >= 20}
        self.side = self.rng.randint(0, 1)
        return {"observe_type": "coin", "side": self.side, "age": self.age, **outcome}


class CoinServer(socketserver.ThreadingTCPServer):
    """`shares` is "world" or "generator". Clients past `seats` are dropped, or with `ignores_surplus` get no answer.

    `extra(table, steps)` says whether a reply is sent twice, `drops(steps)` whether the connection ends instead.
    """

    daemon_threads, request_queue_size = True, 64

    def __init__(self, shares=None, follows_seeds=True, seats=99, ignores_surplus=False, delay_s=0):
        super().__init__(("127.0.0.1", 0), _Seat)
        self.shares, self.follows_seeds, self.delay_s = shares, follows_seeds, delay_s
        self.seats, self.ignores_surplus = seats, ignores_surplus
        self.extra, self.drops = lambda table, steps: False, lambda steps: False
        # Whether an action after the end of an episode costs the connection.
        self.is_strict = False
        self.table, self.lock = Table(random.Random()), threading.Lock()
        self.visits = self.seated = self.steps = 0
        self.overrides = "env.id=guessing:NameTheCoin", f"env.connection.port={self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Seat(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        server = self.server
        with server.lock:
            server.visits, server.seated = server.visits + 1, server.seated + 1
            has_seat = server.seated <= server.seats
        with contextlib.suppress(ConnectionError):
            if has_seat:
                self.play(server)
            elif server.ignores_surplus:
                self.rfile.read()
        with server.lock:
            server.seated -= 1

    def play(self, server):
        own = Table(server.table.rng if server.shares == "generator" else random.Random())
        table = server.table if server.shares == "world" else own
        for request in map(json.loads, self.rfile):
            time.sleep(server.delay_s)
            if server.is_strict and "side" in request and table.age >= 20:
                return
            with server.lock:
                line = json.dumps(table.answer(request, server.follows_seeds)).encode() + b"\n"
                steps = server.steps = server.steps + ("side" in request)
            if "side" in request and server.drops(steps):
                return
            self.wfile.write(line)
            if "side" in request and server.extra(table, steps):
                # Late enough that the next request is already on its way.
                time.sleep(server.delay_s / 2)
                self.wfile.write(line)


def __getattr__(name):
    """A stored run names its network here. It lives elsewhere, so that workers are spared importing torch."""
    if name != "RandomFeatures":
        raise AttributeError(name)
    from toys import RandomFeatures

    return RandomFeatures
