"""A stand-in for an env, where only its spaces matter."""

import copy

import gymnasium
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnv


class SpacesOnlyEnv(gymnasium.Env):
    """An env with nothing but spaces, for building a model that will not step it."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def vectorised(self) -> VecEnv:
        """Two of them, since PPO refuses a rollout of a single step."""
        return DummyVecEnv([lambda: self, lambda: copy.copy(self)])
