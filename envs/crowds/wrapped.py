"""Gymnasium wrappers around each agent of a crowd.

Wrappers pull: they call `step` and wait for its result. A crowd pushes its entries. So each agent's wrappers run in a
greenlet, which sleeps whenever it needs the policy's next action or the world's next entry.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import gymnasium
from greenlet import getcurrent, greenlet

from ..errors import GymwireError
from .crowd import Entry, OwnTotals, asked

Wrap = Callable[[gymnasium.Env], gymnasium.Env]


class WrappedCrowd(gymnasium.Wrapper):
    """A crowd whose agents each have wrappers of their own.

    A world cannot reset one agent. So where the wrappers end an episode, as a time limit does, they start another from
    the same observation, which is not scored. Once that is so for every agent, the world's episode is truncated.
    """

    def __init__(self, env: gymnasium.Env, wrap: Wrap) -> None:
        super().__init__(env)
        self._wrap = wrap
        # What the agents' wrappers have given out: entries for the policy, and actions for the world.
        self.entries: list[Entry] = []
        self.actions: dict[Hashable, Any] = {}
        self.has_paid = False
        self._playing: dict[Hashable, _AgentEnv] = {}
        self._idle = [_AgentEnv(self, wrap)]
        # One agent's wrappers, to look at.
        self.specimen = self._idle[0].wrapped
        self.observation_space, self.action_space = self.specimen.observation_space, self.specimen.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        while self._playing:
            self._idle.append(self._playing.popitem()[1].abandoned())
        self.entries, self.actions = [], {}
        self._push(self.env.reset(seed=seed, options=options)[0])
        # Wrappers may take steps of their own before they show anything.
        while not self.entries:
            if any(self._step_world()):
                return self.reset(options=options)
        return self._take_entries(), {}

    def step(self, action: Mapping[Hashable, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        for agent, chosen in action.items():
            self._playing[agent].resume(chosen)
        terminated, truncated = (False, False) if asked(self.entries) else self._step_world()
        is_all_overtime = bool(self._playing) and not any(each.is_scored for each in self._playing.values())
        return self._take_entries(), 0.0, terminated, truncated or is_all_overtime, {}

    def close(self) -> None:
        for each in (*self._idle, *self._playing.values()):
            each.wrapped.close()
        super().close()

    def _step_world(self) -> tuple[bool, bool]:
        actions, self.actions = self.actions, {}
        entries, _, terminated, truncated, _ = self.env.step(actions)
        self._push(entries)
        return terminated, truncated

    def _push(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.agent in self._playing:
                self._playing[entry.agent].resume(entry)
            else:
                self._playing[entry.agent] = self._idle.pop() if self._idle else _AgentEnv(self, self._wrap)
                self._playing[entry.agent].begin(entry, int(self.np_random.integers(2**31)))
            if entry.terminated or entry.truncated:
                self._idle.append(self._playing.pop(entry.agent))

    def _take_entries(self) -> list[Entry]:
        entries, self.entries = self.entries, []
        return entries


class _AgentEnv(gymnasium.Env):
    """One agent after another, as the env inside one set of wrappers."""

    def __init__(self, crowd: WrappedCrowd, wrap: Wrap) -> None:
        self.observation_space, self.action_space = crowd.env.observation_space, crowd.env.action_space
        self._crowd = crowd
        self.wrapped = wrap(self)

    def begin(self, entry: Entry, seed: int) -> None:
        self._latest, self._episode, self.is_scored = entry, greenlet(self._play), True
        self.resume(seed)

    def resume(self, value: Any) -> None:
        self._episode.parent = getcurrent()
        self._episode.switch(value)

    def abandoned(self) -> _AgentEnv:
        self._episode.parent = getcurrent()
        self._episode.throw()
        return self

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._refuse_if_over()
        self._reward, self._length = 0.0, 0
        return self._latest.observation, dict(self._latest.info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._refuse_if_over()
        self._crowd.actions[self._latest.agent] = action
        self._latest = _, observation, reward, terminated, truncated, info, _ = _sleep()
        self._reward, self._length = self._reward + reward, self._length + 1
        self._crowd.has_paid |= bool(reward)
        return observation, reward, terminated, truncated, dict(info)

    def _play(self, seed: int | None) -> None:
        while not self._is_over():
            observation, info = self.wrapped.reset(seed=seed)
            if self._is_over():
                return
            self._play_episode(Entry(self._latest.agent, observation, 0.0, False, False, info))
            self.is_scored, seed = False, None

    def _play_episode(self, entry: Entry) -> None:
        crowd = self._crowd
        while not (entry.terminated or entry.truncated):
            crowd.entries.append(entry)
            observation, reward, terminated, truncated, info = self.wrapped.step(_sleep())
            # A wrapper may hide the ending, but the agent is gone.
            truncated = truncated or (self._is_over() and not terminated)
            entry = Entry(entry.agent, observation, float(reward), terminated, truncated, info)
        totals = OwnTotals(self._reward, self._length, crowd.has_paid, self.is_scored)
        crowd.entries.append(entry._replace(totals=totals))

    def _is_over(self) -> bool:
        return self._latest.terminated or self._latest.truncated

    def _refuse_if_over(self) -> None:
        if self._is_over():
            raise GymwireError(
                "A wrapper has reset or stepped an agent after the end of its episode, which only its world can do. "
                "Take that wrapper out of env.wrappers."
            )


def _sleep() -> Any:
    caller: Any = getcurrent().parent
    return caller.switch()
