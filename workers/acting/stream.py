"""The one loop in which a policy acts in an env."""

from collections.abc import Mapping
from typing import Any, Protocol

from ...envs.errors import ConnectionFault
from ..worlds.replica import Replica
from .actor import Actor
from .jobs import ReplicaJob


class StreamConsumer(Protocol):
    """What a stream's steps are taken for: a fragment, or an evaluation episode."""

    # The policy's noise for the step that has been prepared.
    noise: Any

    def prepare_step(self) -> bool:
        """Whether it wants another step. If so, the replica is in an episode."""
        ...

    def choose(self, action: Any, row: int) -> Any:
        """The action to take, given the policy's from this row of the actor."""

    def add_step(self, reward: float, terminated: bool, truncated: bool, info: Mapping[str, Any]) -> None: ...

    def lose_step(self) -> None:
        """A fault has ended the episode, and the step never happened."""


def stream(replica: Replica, actor: Actor, row: int, consumer: StreamConsumer) -> ReplicaJob:
    """One agent's steps in a replica, with one row of the actor. It yields whenever that row needs an action."""
    is_masked, for_env, actions, noise = bool(actor.plan.mask_width), actor.for_env, actor.actions, actor.noise
    while consumer.prepare_step():
        try:
            actor.show(row, replica.observation, replica.mask() if is_masked else None, not replica.length)
            noise[row] = consumer.noise
            yield
            reward, terminated, truncated, info = replica.step(for_env(consumer.choose(actions[row], row)))
        except ConnectionFault:
            consumer.lose_step()
        else:
            consumer.add_step(reward, terminated, truncated, info)
