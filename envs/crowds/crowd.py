"""The form that every world with many agents is given."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import gymnasium

from ..errors import GymwireError

MAX_AGENTS = 65_536


class OwnTotals(NamedTuple):
    """What the world itself has paid in an episode that came through wrappers."""

    reward: float
    length: int
    # Whether the world has paid anything so far, to any agent.
    has_paid: bool
    # False for what an agent goes on to play after the wrappers have ended its episode.
    is_scored: bool


class Entry(NamedTuple):
    """One agent's news: the result of its latest action or, if it is not playing, the start of its episode.

    Unless the entry ends the episode, the agent must act next. Its mask, if it has one, is the info's "action_mask".
    """

    agent: Hashable
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]
    totals: OwnTotals | None = None


class ByAgent(tuple[Any, ...]):
    """An answer that a world gives for each of its agents."""


class Crowd(gymnasium.Env):
    """A world with many agents, as a `gymnasium.Env` that has the spaces of one agent.

    What it observes is a list of entries. Its action maps each agent that the latest entries have `asked` to that
    agent's action. It pays no reward of its own, and its episode ends when it needs a reset.
    """

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """A method of the world's own, for a callback."""
        return self.get_wrapper_attr(name)(*arguments, **keywords)

    def assign(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def learning_wrapper(self) -> str | None:
        """The name of one inside the world whose observations depend on statistics of earlier episodes."""


def is_crowd(env: gymnasium.Env) -> bool:
    return isinstance(env.unwrapped, Crowd)


def asked(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if not (entry.terminated or entry.truncated)]


def shared_space[T](by_agent: Mapping[Any, T], kind: str) -> T:
    """The space that all these agents have."""
    (first, space), *others = by_agent.items()
    for agent, other in others:
        if other != space:
            raise GymwireError(
                f"The agents share one policy, so they need the same {kind} space. "
                f"But agent {first} has {space}, and agent {agent} has {other}."
            )
    return space
