"""The ledger with legal moves, continuous actions or goals."""

import gymnasium
import numpy as np

from gymwire.envs.examples.ledger import Ledger, Pick


class MaskedLedger(Ledger):
    def legal_actions(self, observe):
        return [Pick(choice=choice) for choice in range(4) if choice != observe.step % 4]


class Dialled(gymnasium.ActionWrapper):
    """The ledger's choice as a continuous action."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def action(self, action):
        return int(choice_of(action[0]))


def choice_of(dial):
    return np.minimum((dial + 1) * 2, 3).astype(int)


class AsGoals(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = gymnasium.spaces.Dict(dict.fromkeys(keys, env.observation_space))

    def observation(self, observation):
        return dict.fromkeys(self.observation_space, observation)

    def compute_reward(self, achieved, desired, infos):
        assert (achieved[:, 0] == desired[:, 0]).all(), "a goal from another episode"
        return (achieved == desired).all(-1)
