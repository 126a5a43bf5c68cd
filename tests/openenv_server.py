"""python openenv_server.py PORT: a guessing game on the openenv package, with a schema that lacks its bounds."""

import random
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    action_type: str = "guess"
    cup: int


class Cups(Observation):
    cups: list[int]
    hint: str | None = None
    debug: dict = {}


class Shells(Environment):
    """Name the cup that holds the pea, five times."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, prize=1, **_):
        self.rng, self.turns, self.prize = random.Random(seed), 0, prize
        return self.shuffle(None)

    def step(self, action, **_):
        assert action.action_type == "guess"
        self.turns += 1
        return self.shuffle(self.prize * (action.cup == self.pea))

    def shuffle(self, reward):
        self.pea = self.rng.randrange(3)
        return Cups(cups=[cup == self.pea for cup in range(3)], reward=reward, done=self.turns == 5)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    uvicorn.run(create_fastapi_app(Shells, Guess, Cups, max_concurrent_envs=2), host="127.0.0.1", port=int(sys.argv[1]))
