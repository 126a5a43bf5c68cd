"""The VecEnvs that a user of SB3 would write for worlds with many agents."""

import json
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from websockets.sync.client import connect
from workloads import AGENTS


class _CartPoles(VecEnv):
    def __init__(self, count: int) -> None:
        super().__init__(count, spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(2))

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None] * self.num_envs

    def env_is_wrapped(self, *_: Any, **__: Any) -> list[bool]:
        return [False] * self.num_envs

    def close(self) -> None:
        pass

    set_attr = env_method = get_attr


class CrowdVecEnv(_CartPoles):
    """It sends on all its connections, and then reads from all."""

    def __init__(self, url: str, connections: int) -> None:
        super().__init__(connections * AGENTS)
        self.sockets = [connect(url, compression=None, ping_interval=None) for _ in range(connections)]

    def reset(self) -> np.ndarray:
        for socket in self.sockets:
            socket.send(json.dumps({"action_type": "env.reset", "seed": None}))
        replies = [json.loads(socket.recv())["agents"] for socket in self.sockets]
        self.places = {entry["agent"]: place for place, entry in enumerate(replies[0])}
        return np.float32([_state(entry) for reply in replies for entry in reply])

    def step_wait(self) -> Any:
        for socket, actions in zip(self.sockets, self.actions.reshape(-1, AGENTS).tolist(), strict=True):
            pushes = [
                {"agent": agent, "action_type": "cartpole.push", "direction": ("left", "right")[action]}
                for agent, action in zip(self.places, actions, strict=True)
            ]
            socket.send(json.dumps({"action_type": "env.step", "agents": pushes}))
        observations, infos = np.zeros((self.num_envs, 4), np.float32), [{} for _ in range(self.num_envs)]
        dones = np.zeros(self.num_envs, bool)
        for number, socket in enumerate(self.sockets):
            for entry in json.loads(socket.recv())["agents"]:
                row = number * AGENTS + self.places[entry["agent"]]
                observations[row] = _state(entry)
                if entry["terminated"] or entry["truncated"]:
                    dones[row] = True
                    infos[row] = {"terminal_observation": _state(entry), "TimeLimit.truncated": entry["truncated"]}
        return observations, np.ones(self.num_envs, np.float32), dones, infos


class EnvPoolVecEnv(_CartPoles):
    """An ended env is reset at once, as SB3 expects."""

    def __init__(self, count: int) -> None:
        import envpool

        super().__init__(count)
        self.pool = envpool.make_gymnasium("CartPole-v1", num_envs=count)

    def reset(self) -> np.ndarray:
        return self.pool.reset()[0]

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, _ = self.pool.step(self.actions)
        dones, infos = terminated | truncated, [{} for _ in range(self.num_envs)]
        if len(ended := np.flatnonzero(dones)):
            for row in ended:
                infos[row] = {"terminal_observation": observations[row].copy(), "TimeLimit.truncated": truncated[row]}
            observations[ended] = self.pool.reset(ended)[0]
        return observations, rewards, dones, infos


def _state(entry: dict[str, Any]) -> np.ndarray:
    return np.float32([entry[key] for key in ("x", "x_dot", "theta", "theta_dot")])
