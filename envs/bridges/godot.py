"""A game that uses the Godot RL Agents plugin."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator

from .. import Action, Array, GymwireError, MultiAgentEnv, Observe, ProtocolError, TcpConnection
from .models import action_class, field_name, observe_class

TAG = "godot.observation"
# The plugin only warns of a version other than its own.
HANDSHAKE = {"type": "handshake", "major_version": "0", "minor_version": "7"}


class Godot(MultiAgentEnv):
    """A Godot game, in which each of the plugin's agents is an agent. They restart by themselves."""

    connection_class = TcpConnection

    async def connect(self) -> None:
        await super().connect()
        await self.connection.send(HANDSHAKE)
        about = await self._ask({"type": "env_info"}, "env_info", "observation_space", "action_space")
        if about.get("n_agents") == 0 or not about["observation_space"]:
            raise GymwireError("The game has no agents. Add an AIController node to its scene.")
        self.published = {side: _shared(about[f"{side}_space"], side) for side in ("observation", "action")}

    @classmethod
    def messages_from(cls, published: dict[str, Any]) -> tuple[list[type[Observe]], list[type[Action]]]:
        observed = {key: (_observed(key, space), ...) for key, space in published["observation"].items()}
        played = {key: (_played(key, space), ...) for key, space in published["action"].items()}
        return [observe_class("Observation", TAG, observed)], [action_class("Move", "godot.action", played)]

    async def reset(self, seed: int | None = None) -> dict[str, Any]:
        """The plugin takes a seed only on its command line."""
        reply = await self._ask({"type": "reset"}, "reset", "obs")
        return {"agents": [self._entry(agent, observation) for agent, observation in enumerate(reply["obs"])]}

    async def step(self, action: Mapping[str | int, Action]) -> dict[str, Any]:
        actions = [action[agent].model_dump(mode="json", by_alias=True) for agent in range(len(action))]
        reply = await self._ask({"type": "action", "action": actions}, "step", "obs", "reward", "done")
        if not len(actions) == len(reply["obs"]) == len(reply["reward"]) == len(reply["done"]):
            raise ProtocolError(f"The game has answered {len(actions)} agents' actions with another number of agents.")
        entries = []
        for agent, (observation, reward, done) in enumerate(
            zip(reply["obs"], reply["reward"], reply["done"], strict=True)
        ):
            entry = self._entry(agent, observation)
            info = reply["info"][agent] if reply.get("info") else None
            entries.append(entry | {"reward": reward, "terminated": done, "info": info})
            if done:
                # The agent has restarted, so this observation is its next episode's first.
                entries.append(entry)
        return {"agents": entries}

    async def let_go(self) -> None:
        await self.connection.send({"type": "close"})

    async def _ask(self, request: dict[str, Any], answer: str, *keys: str) -> dict[str, Any]:
        reply = await self.exchange(request)
        if not (isinstance(reply, dict) and reply.get("type") == answer and reply.keys() >= set(keys)):
            raise ProtocolError(f"The Godot plugin should answer {request['type']} with {answer}, not {reply!r:.200}.")
        return reply

    def _entry(self, agent: int, observation: dict[str, Any]) -> dict[str, Any]:
        fields = {field_name(key): value for key, value in observation.items()}
        return {"agent": agent, "observe_type": TAG, **fields}


def _shared(spaces: dict[str, Any] | list[dict[str, Any]], side: str) -> dict[str, Any]:
    """Newer plugins give a space for each agent."""
    first, *others = spaces if isinstance(spaces, list) else [spaces]
    for agent, other in enumerate(others, 1):
        if other != first:
            raise GymwireError(
                f"The agents share one policy, so they need the same {side} space. "
                f"But agent 0 has {first}, and agent {agent} has {other}."
            )
    return first


def _from_hex(pixels: Any) -> Any:
    if isinstance(pixels, list) and pixels and isinstance(pixels[0], float):
        raise ValueError('a key with "2d" in its name is an image, sent in hex. Rename this one')
    return bytes.fromhex(pixels) if isinstance(pixels, str) else pixels


def _observed(key: str, space: dict[str, Any]) -> Any:
    match space:
        case {"space": "box", "size": size}:
            shape = tuple(int(side) for side in np.ravel(size))
            if "2d" in key:
                return Annotated[np.ndarray, Array(shape, "uint8"), BeforeValidator(_from_hex)]
            # Observations often leave the [-1, 1] that the plugin declares, so they get no bounds.
            return Annotated[np.ndarray, Array(shape)]
        case {"space": "discrete", "size": size}:
            return _choice(size)
    raise GymwireError(f"The game's observation {key} is {space}. Only box and discrete ones can be observed.")


def _played(key: str, space: dict[str, Any]) -> Any:
    match space:
        case {"action_type": "continuous", "size": size}:
            return Annotated[np.ndarray, Array((int(size),), low=-1, high=1)]
        case {"action_type": "discrete", "size": size}:
            return _choice(size)
    raise GymwireError(f"The game's action {key} is {space}. Only continuous and discrete ones can be played.")


def _choice(size: Any) -> Any:
    return Literal[tuple(range(int(size)))]  # pyright: ignore
