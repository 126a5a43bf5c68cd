"""One env with all that the config puts around it."""

import contextlib
import copy
import functools
import gc
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from ...envs.adapters.adapter import TypedAdapter
from ...envs.adapters.fitting import fit
from ...envs.adapters.masks import MaskLayout
from ...envs.adapters.threaded import Threaded
from ...envs.adapters.wrappers import layers, learning_wrapper_of
from ...envs.crowds.crowd import Crowd, is_crowd
from ...envs.crowds.wrapped import WrappedCrowd
from ...envs.errors import GymwireError
from .masks import MaskGuard, mask_method
from .meter import EpisodeMeter
from .spec import ReplicaSpec

# How many objects are searched for a socket, nearest to the env first.
MAX_SEARCHED = 20_000
NO_MASK = (
    "The policy needs to know which actions are legal, and the env does not say. Define legal_actions(self, observe) "
    'on a typed Env. Give a plain one action_masks(), or an "action_mask" in every info.'
)


class EnvStack:
    """One env in all its layers: the bare one, the user's wrappers, a thread if it blocks, and the space fitting."""

    # With everything around it, and with only the user's wrappers.
    env: gymnasium.Env
    wrapped: gymnasium.Env
    # A crowd's masks and totals come with its entries, so it has no meter and no method for masks.
    is_crowd: bool
    meter: EpisodeMeter | None = None
    _inmost: gymnasium.Env
    _mask_method: Callable[[], Any] | None = None

    def __init__(self, spec: ReplicaSpec, index: int, port: int | None) -> None:
        self.port = port

        def build() -> gymnasium.Env:
            bare = spec.recipe.build_bare(index, port, spec.render_mode)
            self.wrapped = spec.recipe.wrap(bare)
            self._inmost, self.is_crowd = bare.unwrapped, is_crowd(bare)
            if not self.is_crowd:
                self._mask_method = mask_method(self.wrapped)
                if spec.is_masked and not isinstance(self._inmost, TypedAdapter):
                    MaskGuard.install(self.wrapped, bare)
                self.meter = EpisodeMeter.inside(self.wrapped, bare)
            return self.wrapped

        self._thread = Threaded(build, spec.recipe.deadline_s()) if spec.recipe.is_threaded() else None
        env = self._thread or build()
        self.env = fit(env, spec.layout) if spec.layout else env
        # False until it has had the calls that were made on the env before it.
        self.is_used = False
        self.typed = self._inmost if isinstance(self._inmost, TypedAdapter) else None
        if self.typed:
            self.typed.session.reads_early, self.typed.session.awaits_client = True, False
            if index == 0 and spec.recipe.name_if_masked():
                self.typed.compare_legal_actions_with(spec.recipe.unconnected_env)

    def run[T](self, function: Callable[[gymnasium.Env], T]) -> T:
        """`function` of the env as the user wrapped it, on that env's own thread."""
        return self._thread.run(function, self.wrapped) if self._thread else function(self.wrapped)

    @functools.cached_property
    def mask_layout(self) -> MaskLayout:
        return MaskLayout(self.wrapped.action_space)

    @functools.cached_property
    def spare_action_space(self) -> gymnasium.Space:
        """A copy, to draw from without moving the env's own generator."""
        return copy.deepcopy(self.env.action_space)

    def given_mask(self, info: Mapping[str, Any] | None) -> Any:
        """The mask of legal actions as the env gives it, by a method or in its latest info. None if it gives none."""
        if method := self._mask_method:
            return self.run(lambda _: method())
        return (info or {}).get("action_mask")

    def fit_mask(self, given: Any, observation: Any) -> np.ndarray:
        """The same as the policy takes it."""
        if given is None:
            raise GymwireError(NO_MASK)
        return self.mask_layout.fit(given, observation)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.env.close()

    def is_separable(self) -> bool:
        """Whether a new env could go on with this one's connection."""
        return bool(self.typed and self.typed.session.is_separable)

    def is_connected(self) -> bool:
        """Whether its world is known to be outside the process. A plain env need not say so, but may hold a socket."""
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

    def classes(self) -> list[type]:
        """Those of its layers, and of the user's own object inside an adapter."""
        return [*map(type, layers(self.wrapped)), type(getattr(self._inmost, "env", None))]

    def learning_wrapper(self) -> str | None:
        """The name of a wrapper whose observations depend on statistics of earlier episodes, if there is one."""
        if not isinstance(self._inmost, Crowd):
            return learning_wrapper_of(self.wrapped)
        around = self.wrapped.specimen if isinstance(self.wrapped, WrappedCrowd) else self._inmost
        return learning_wrapper_of(around) or self._inmost.learning_wrapper()


@contextlib.contextmanager
def noting_connects() -> Iterator[list[Any]]:
    """The addresses that this thread connects to meanwhile, as a client does that keeps no socket between requests."""
    addresses, thread, connect = [], threading.current_thread(), socket.socket.connect

    def noted(self: socket.socket, address: Any) -> None:
        if threading.current_thread() is thread:
            addresses.append(address)
        connect(self, address)

    socket.socket.connect = noted
    try:
        yield addresses
    finally:
        socket.socket.connect = connect
