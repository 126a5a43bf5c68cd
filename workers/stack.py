"""One env with all that the config puts around it."""

import contextlib
import copy
import gc
import socket
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import gymnasium

from ..envs.adapter import ConnectedEnv
from ..envs.recipe import apply_wrapper
from ..envs.spaces.fitting import fit
from ..envs.threads import Threaded
from ..envs.wrappers import learns_statistics
from .meter import EpisodeMeter, layers
from .plan import Plan

T = TypeVar("T")

# How many objects are searched for a socket, nearest to the env first.
MAX_SEARCHED = 20_000


class EnvStack:
    """The bare env, the user's wrappers, the thread of an env that blocks, and the fitting of its spaces."""

    # With everything around it, and with only the user's wrappers.
    env: gymnasium.Env
    wrapped: gymnasium.Env
    meter: EpisodeMeter | None
    _bare: gymnasium.Env

    def __init__(self, plan: Plan, index: int, port: int | None) -> None:
        self.port, self._plan = port, plan

        def build() -> gymnasium.Env:
            self._bare = plan.recipe.build_bare(index, port, plan.render_mode)
            return self._wrap()

        self._thread = Threaded(build, plan.recipe.deadline_s()) if plan.recipe.is_threaded() else None
        self._fit(self._thread or build())
        inmost = self._bare.unwrapped
        self.typed = inmost if isinstance(inmost, ConnectedEnv) else None
        if self.typed:
            self.typed.reads_ahead = True

    def rewrapped(self) -> "EnvStack":
        """New wrappers around the same bare env. Closing either stack closes that env."""
        other = copy.copy(self)
        wrapped = self.run(lambda _: other._wrap())
        if self._thread:
            other._thread = copy.copy(self._thread)
            other._thread.env = wrapped
        other._fit(other._thread or wrapped)
        return other

    def shares_env_with(self, other: "EnvStack") -> bool:
        return self._bare is other._bare

    def run(self, function: Callable[[gymnasium.Env], T]) -> T:
        """`function` of the env as the user wrapped it, on that env's own thread."""
        return self._thread.run(function, self.wrapped) if self._thread else function(self.wrapped)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.env.close()

    def is_connected(self) -> bool:
        """Whether its world is outside the process. A plain env need not say so, and is searched for a socket."""
        if self.typed or self._thread:
            return True
        found, seen = [self.wrapped], {id(self.wrapped)}
        for item in found:
            if issubclass(type(item), socket.socket):
                return True
            if len(found) < MAX_SEARCHED and not issubclass(type(item), type | ModuleType | FunctionType):
                new = {
                    id(each): each for each in gc.get_referents(item) if id(each) not in seen and gc.is_tracked(each)
                }
                seen.update(new)
                found += new.values()
        return False

    def learning_wrapper(self) -> str | None:
        """The name of a wrapper whose observations depend on statistics of earlier episodes, if there is one."""
        for layer in layers(self.wrapped):
            if isinstance(layer, gymnasium.wrappers.NormalizeObservation) and layer.update_running_mean:
                return type(layer).__name__
        pairs = zip(self._plan.recipe.wrappers, self._layers, self._layers[1:], strict=False)
        return next((type(outer).__name__ for each, inner, outer in pairs if learns_statistics(each, inner)), None)

    def _wrap(self) -> gymnasium.Env:
        self._layers: list[Any] = [self._bare]
        for wrapper in self._plan.recipe.wrappers:
            self._layers.append(apply_wrapper(wrapper, self._layers[-1]))
        self.wrapped = self._layers[-1]
        self.meter = EpisodeMeter.inside(self.wrapped, self._bare)
        # Whether a policy has acted in it, so that its wrappers may be in the middle of something.
        self.is_used = False
        return self.wrapped

    def _fit(self, env: gymnasium.Env) -> None:
        self.env = fit(env, self._plan.layout) if self._plan.layout else env
