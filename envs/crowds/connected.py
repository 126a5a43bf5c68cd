"""A `MultiAgentEnv` as a crowd."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..adapters.adapter import TypedAdapter
from ..env import MultiAgentEnv
from ..errors import ProtocolError, brief
from ..loop import wait
from ..messages import Action, Frame, Observe
from .crowd import MAX_AGENTS, Crowd, Entry

# The pause before a world in which nobody plays is reset again.
EMPTY_S = 0.05


@dataclass(slots=True)
class _Agent:
    """An agent that is playing or waiting."""

    encode: Callable[[Observe], Any]
    observe: Observe | None = None
    mask: Any = None
    # None from an entry until the agent has answered it.
    action: Action | None = None


class ConnectedCrowd(TypedAdapter, Crowd):
    """A `MultiAgentEnv` as a crowd. An agent's action is a member of the action space or a typed Action."""

    env: MultiAgentEnv

    def __init__(self, env: MultiAgentEnv, timeout_s: float | None = None) -> None:
        super().__init__(env, timeout_s)
        self._agents: dict[str | int, _Agent] = {}
        # The typed message of each of the latest entries.
        self.observes: list[Observe] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        reply = wait(self.session.start(self._reset_until_somebody_plays, seed))
        self._agents = {}
        entries, self.session.has_begun = self._read(reply), True
        if not entries:
            raise ProtocolError(f"Every agent's episode is over as soon as the world has been reset: {brief(reply)}")
        return entries, {}

    def step(self, action: Mapping[Any, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._need_episode()
        if action.keys() != set(self.env.asked):
            raise ValueError(f"The agents {brief(self.env.asked)} need an action each, not {brief(list(action))}.")
        messages = {}
        for name, chosen in action.items():
            agent = self._agents[name]
            messages[name] = agent.action = chosen if isinstance(chosen, Action) else self.schema.decode(chosen)
            if agent.mask is not None:
                self._check_legal(agent.action, agent.mask, agent.observe)
        entries = self._read(wait(self.session.request(self._step_until_somebody_is_listed, messages)))
        return entries, 0.0, not self._agents, False, {}

    def has_agents(self) -> bool:
        """Whether any is playing or waiting."""
        return bool(self._agents)

    async def _reset_until_somebody_plays(self, seed: int | None) -> Frame:
        while _is_empty(reply := await self.env.reset(seed)):
            await asyncio.sleep(EMPTY_S)
        return reply

    async def _step_until_somebody_is_listed(self, actions: Mapping[str | int, Action]) -> Frame:
        while _is_empty(reply := await self.env.step(actions)):
            actions, self.env.asked = {}, []
            # A connection that never waits must not keep the deadline from passing.
            await asyncio.sleep(0)
        return reply

    def _read(self, reply: Frame) -> list[Entry]:
        frames = reply.get("agents") if isinstance(reply, dict) else None
        if not isinstance(frames, list):
            raise ProtocolError(f'A MultiAgentEnv needs replies with a list of "agents", but this came: {brief(reply)}')
        self.observes = []
        entries = [entry for frame in frames if (entry := self._entry(frame))]
        self.env.asked = [name for name, agent in self._agents.items() if agent.action is None]
        if len(self._agents) > MAX_AGENTS:
            raise ProtocolError(f"A world has over {MAX_AGENTS:,} agents. End the episode of each one that leaves.")
        return entries

    def _entry(self, frame: Frame) -> Entry | None:
        """None for an episode that is over before its agent could act."""
        name = frame.get("agent") if isinstance(frame, dict) else None
        if type(name) not in (str, int):
            raise ProtocolError(f'Each entry needs an "agent", a string or an integer, but this came: {brief(frame)}')
        assert name is not None
        (observe, info), agent = self._parse(frame), self._agents.get(name)
        if agent is None:
            if any(self._endings(frame, observe)):
                return None
            agent = self._agents[name] = _Agent(self.schema.episode_encoder())
            reward, terminated, truncated = 0.0, False, False
        elif agent.action is None:
            raise ProtocolError(f"A reply lists the agent {brief(name)} again, though its episode has not ended.")
        else:
            reward, terminated, truncated = self._outcome(frame, observe, agent.action)
        agent.observe, agent.action = observe, None
        self.observes.append(observe)
        if terminated or truncated:
            del self._agents[name]
        elif self.schema.moves:
            agent.mask = self._mask_for(observe)
            info["action_mask"] = agent.mask.copy()
        return Entry(name, agent.encode(observe), reward, terminated, truncated, info)


def _is_empty(reply: Frame) -> bool:
    return isinstance(reply, dict) and reply.get("agents") == []
