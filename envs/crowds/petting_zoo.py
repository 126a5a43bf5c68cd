"""PettingZoo's two kinds of env as crowds. They are known by their methods, so PettingZoo is not imported."""

import inspect
from collections.abc import Mapping
from typing import Any

from ..errors import GymwireError
from .crowd import Crowd, Entry, shared_space


def is_petting_zoo(env: Any) -> bool:
    return inspect.ismethod(getattr(env, "action_space", None))


def as_crowd(env: Any) -> Crowd:
    return TurnCrowd(env) if hasattr(env, "agent_iter") else ParallelCrowd(env)


class _PettingZooCrowd(Crowd):
    """What both kinds share."""

    def __init__(self, env: Any) -> None:
        self.env = env
        if not (agents := getattr(env, "possible_agents", None)):
            raise GymwireError(f"{type(env).__name__} needs possible_agents, with at least one, to tell its spaces.")
        self.observation_space = shared_space({agent: env.observation_space(agent) for agent in agents}, "observation")
        self.action_space = shared_space({agent: env.action_space(agent) for agent in agents}, "action")
        self._playing = set[Any]()

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self, name) or hasattr(self.env.unwrapped, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self if hasattr(self, name) else self.env.unwrapped, name)

    def assign(self, name: str, value: Any) -> None:
        setattr(self.env.unwrapped, name, value)

    def close(self) -> None:
        self.env.close()

    def _entries(self, agent: Any, observation: Any, reward: float, *endings: bool, info: Any) -> list[Entry]:
        """None for an agent whose episode is over before it could act."""
        terminated, truncated = map(bool, endings)
        if not (terminated or truncated):
            self._playing.add(agent)
        elif agent in self._playing:
            self._playing.remove(agent)
        else:
            return []
        if isinstance(observation, dict) and "action_mask" in observation:
            info = {**(info or {}), "action_mask": observation["action_mask"]}
        return [Entry(agent, observation, float(reward), terminated, truncated, info or {})]


class ParallelCrowd(_PettingZooCrowd):
    """A `ParallelEnv`, whose agents all act at once."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observations, infos = self.env.reset(seed=seed, options=options)
        self._playing.clear()
        return self._read(self.env.agents, observations, {}, {}, {}, infos), {}

    def step(self, action: Mapping[Any, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        results = self.env.step(dict(action))
        return self._read(dict.fromkeys([*action, *self.env.agents]), *results), 0.0, not self._playing, False, {}

    def _read(
        self, agents: Any, observations: Any, rewards: Any, ended: Any, timed_out: Any, infos: Any
    ) -> list[Entry]:
        entries = []
        for agent in agents:
            outcome = rewards.get(agent, 0), ended.get(agent, False), timed_out.get(agent, False)
            entries += self._entries(agent, observations[agent], *outcome, info=infos.get(agent))
        return entries


class TurnCrowd(_PettingZooCrowd):
    """An `AECEnv`, whose agents take turns."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.env.reset(seed=seed, options=options)
        self._playing.clear()
        # What each agent had earned before its first turn. It is paid with that turn, so that the totals are whole.
        self._advances: dict[Any, float] = {}
        return self._until_next_turn(), {}

    def step(self, action: Mapping[Any, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.env.step(*action.values())
        return self._until_next_turn(), 0.0, not self.env.agents, False, {}

    def _until_next_turn(self) -> list[Entry]:
        env, entries = self.env, []
        while env.agents:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            if agent in self._playing:
                reward += self._advances.pop(agent, 0)
            else:
                self._advances[agent] = reward
            entries += self._entries(agent, observation, reward, terminated, truncated, info=info)
            if not (terminated or truncated):
                break
            # That is how PettingZoo takes an agent out.
            env.step(None)
        return entries
