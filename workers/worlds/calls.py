"""What callbacks have done to a training env, kept so that it can be done again to the env's replacement."""

from collections import Counter
from typing import Any, NamedTuple

import gymnasium

from ...envs.crowds.crowd import Crowd

MAX_CALLS = 10_000
# What SB3 and its algorithms call at every step, only to ask.
_QUESTIONS = {"action_masks", "compute_reward", "render"}


class EnvCall(NamedTuple):
    """A VecEnv's `env_method`, or its `set_attr`, whose value is the one argument."""

    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    assigns: bool = False

    def __call__(self, env: gymnasium.Env) -> Any:
        if isinstance(crowd := env.unwrapped, Crowd):
            reach = crowd.assign if self.assigns else crowd.call
            return reach(self.name, *self.arguments, **self.keywords)
        if self.assigns:
            return setattr(env, self.name, *self.arguments)
        return env.get_wrapper_attr(self.name)(*self.arguments, **self.keywords)

    def is_pure(self) -> bool:
        """Whether it depends on its arguments alone, so that it need not wait for a step to end."""
        return self.name == "compute_reward" and not self.assigns

    def may_change_env(self) -> bool:
        return self.assigns or self.name not in _QUESTIONS


class CallJournal:
    """The calls on one replica, in order. Past `MAX_CALLS`, the most frequent method loses its older half."""

    def __init__(self) -> None:
        self.calls: list[EnvCall] = []
        self.shortened: set[str] = set()

    def add(self, call: EnvCall) -> None:
        if not call.may_change_env():
            return
        # An assignment that no method has seen is undone by the next one.
        at = len(self.calls) - 1
        while call.assigns and at >= 0 and self.calls[at].assigns:
            if self.calls[at].name == call.name:
                del self.calls[at]
            at -= 1
        self.calls.append(call)
        if len(self.calls) > MAX_CALLS:
            name = Counter(each.name for each in self.calls).most_common(1)[0][0]
            places = [at for at, each in enumerate(self.calls) if each.name == name]
            older = set(places[: len(places) // 2])
            self.calls = [each for at, each in enumerate(self.calls) if at not in older]
            self.shortened.add(name)
