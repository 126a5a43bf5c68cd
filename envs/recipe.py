"""How to build an env, as plain values that can travel to a worker."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
from collections.abc import Callable
from typing import Any, Literal, Self
from urllib.parse import urlsplit

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .adapters.adapter import ConnectedEnv, TypedAdapter
from .adapters.old_gym import gym_importable
from .adapters.real_time import RealTimeEnv, check_real_time
from .adapters.session import Session
from .adapters.threaded import Threaded
from .connections.door import Door, Ticket
from .connections.listening import PRIVATE_KEY, TICKET_KEY, ListenableConnection
from .connections.process import ProcessConnection
from .creating import create_plain, create_typed
from .crowds.connected import ConnectedCrowd
from .crowds.crowd import is_crowd
from .crowds.wrapped import WrappedCrowd
from .env import Env, MultiAgentEnv, explain, has_legal_actions, lacks_messages, with_messages
from .errors import GymwireError, suggest
from .imports import NotFound, instantiate, load_module, locate
from .spaces.schema import schema_of

# Under these keys of `connection`, a list holds one endpoint per replica.
ENDPOINT_KEYS = ("url", "host", "port")

log = logging.getLogger(__name__)


class EnvRecipe(BaseModel):
    """The `env` settings that say what an env is, and the means to build it from them."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    id: str | Callable[..., Any] = Field(description="a Gymnasium id, module:Class or path/file.py:Class")
    connection: dict[str, Any] | list[dict[str, Any]] = Field({}, description="the Connection's connection_info")
    kwargs: dict[str, Any] = Field({}, description="the env's constructor arguments")
    launch: str | list[str | int | float] | None = Field(None, description="a command that starts a simulator")
    launch_per: Literal["worker", "replica"] = Field("worker", description="one simulator per worker or per replica")
    launch_timeout_s: float = Field(60, gt=0, description="how long a simulator may take to start, or may hang")
    wrappers: list[Any] = Field([], description="Gymnasium wrappers, as [{_target_: module.Class}], innermost first")
    max_episode_steps: int | None = Field(None, gt=0, description="truncate episodes at this length")
    timeout_s: float | None = Field(None, gt=0, description="the deadline of each exchange (null: the Env's own, 30)")
    patience_s: float = Field(300, gt=0, description="how long a replica may fail to make a step before the run ends")
    blocking: bool = Field(False, description="give each replica of a plain env that waits on I/O its own thread")
    period_s: float | None = Field(None, gt=0, description="the seconds per step of a world that does not wait")

    # What a run learns on its way: the messages that the outside has published, as JSON, and where the door is.
    _published: str | None = None
    _ticket: Ticket | None = None

    def source(self) -> EnvSpec | Callable[..., Any]:
        """What `id` names."""
        if not isinstance(self.id, str):
            return self.id
        module, _, name = self.id.rpartition(":")
        if module and not hasattr(load_module(module), name) and name in gymnasium.registry:
            return gymnasium.spec(name)
        if self.id in gymnasium.registry:
            return gymnasium.spec(self.id)
        if module or (self.id.rpartition(".")[2].isidentifier() and "." in self.id):
            return locate(self.id)
        advice = suggest(name, gymnasium.registry, "Give a Gymnasium id, module:Class or path/file.py:Class.")
        raise NotFound(f"Gymnasium has no env {name!r}. {advice}")

    def typed_class(self) -> type[Env] | None:
        source = self.source()
        if not (isinstance(source, type) and issubclass(source, Env)):
            return None
        return with_messages(source, self._published) if self._published else source

    def lacks_messages(self) -> bool:
        """Whether only a connection can tell what they are."""
        return lacks_messages(self.typed_class())

    def with_published(self, published: Any) -> Self:
        recipe = self.model_copy()
        recipe._published = None if published is None else json.dumps(published)  # noqa: SLF001
        return recipe

    def with_ticket(self, ticket: Ticket) -> Self:
        recipe = self.model_copy()
        recipe._ticket = ticket  # noqa: SLF001
        return recipe

    def has_ticket(self) -> bool:
        return self._ticket is not None

    def connection_class(self) -> Any:
        """`object` for an env without one."""
        return getattr(self.typed_class(), "connection_class", object)

    def asks_to_listen(self) -> bool:
        sections = self.connection if isinstance(self.connection, list) else [self.connection]
        return any(section.get("listen") is True for section in sections)

    def listens(self) -> bool:
        return self.asks_to_listen() and issubclass(self.connection_class(), ListenableConnection)

    def has_one_door(self) -> bool:
        """Whether all clients come to one address. Otherwise each launched simulator has one, on its `%port%`."""
        return self.listens() and "%port%" not in str(self.launch)

    def open_door(self, port: int | None = None) -> Door:
        door = self.connection_class()(self.connection_info(0, port)).door()
        if port is None:
            log.info(f"Listening at {door.url}. The first client that connects there begins the run.")
        return door

    def name_if_masked(self) -> str | None:
        """The name of the typed Env, if it defines `legal_actions`."""
        typed = self.typed_class()
        return typed.__name__ if typed and has_legal_actions(typed) else None

    def is_threaded(self) -> bool:
        """A plain env that talks to a launched simulator blocks on it, whatever `blocking` says."""
        return (self.blocking or bool(self.launch)) and not self.typed_class()

    def deadline_s(self) -> float:
        return (self.timeout_s or (self.typed_class() or Env).timeout_s) + (self.period_s or 0)

    def time_limit(self) -> int | None:
        source = self.source()
        return self.max_episode_steps or (source.max_episode_steps if isinstance(source, EnvSpec) else None)

    def has_own_simulators(self) -> bool:
        """Whether each replica talks to a program that was started for it alone."""
        if issubclass(self.connection_class(), ProcessConnection):
            return True
        return bool(self.launch) and self.launch_per == "replica" and self.address(0, 1) != self.address(0, 2)

    def address(self, index: int, port: int, whole: bool = False) -> str:
        """Where a replica connects to. `whole` adds its other settings, which may choose a world there."""
        sections = self.connection_info(index, port), fill(self.kwargs, index, port)
        endpoint = [section[key] for section in sections for key in ENDPOINT_KEYS if key in section]
        return repr(sections if whole or not endpoint else endpoint)

    def for_evaluation(self) -> Self:
        """A second Monitor would empty the file that the training's one has written."""
        wrappers = list(self.wrappers)
        for at, each in enumerate(wrappers):
            if isinstance(each, dict) and "filename" in each and str(each.get("_target_")).endswith("Monitor"):
                wrappers[at] = each | {"filename": None}
        return self.model_copy(update={"wrappers": wrappers})

    def connection_info(self, index: int, port: int | None) -> dict[str, Any]:
        info = self.connection
        if isinstance(info, list):
            info = _nth(info, index)
        info = {
            key: _nth(item, index) if key in ENDPOINT_KEYS and isinstance(item, list) else item
            for key, item in info.items()
        }
        info = fill(info, index, port)
        if not self.listens():
            return info
        if port is not None and not self.has_one_door():
            info |= {"url": _with_port(info["url"], port)} if "url" in info else {"port": port}
        return info | {
            TICKET_KEY: self._ticket and self._ticket._replace(replica=index),
            PRIVATE_KEY: not self.has_one_door(),
        }

    def check_connection(self) -> None:
        if self.connection and not self.typed_class():
            raise GymwireError(
                "env.connection is only for an env.id that names a subclass of Gymwire's Env, and this one would "
                "ignore it. Pass a Gymnasium env's constructor arguments as env.kwargs.<name>."
            )
        if self.period_s:
            if not (typed := self.typed_class()):
                raise GymwireError("env.period_s is only for an env.id that names a subclass of Gymwire's Env.")
            check_real_time(typed)
        if self.listens() and self.address(0, 1) != self.address(1, 1):
            raise GymwireError("Gymwire listens at one address for all replicas. Take out the list or the %index%.")

    def build(self, index: int = 0, port: int | None = None, render_mode: str | None = None) -> gymnasium.Env:
        """Replica `index`, talking to the simulator that was launched on `port`."""

        def build() -> gymnasium.Env:
            return self.wrap(self.build_bare(index, port, render_mode))

        return Threaded(build, self.deadline_s()) if self.is_threaded() else build()

    def build_bare(self, index: int = 0, port: int | None = None, render_mode: str | None = None) -> gymnasium.Env:
        """The env before the user's wrappers. It is under its time limit, unless it is a crowd."""
        self.check_connection()
        source, kwargs = self.source(), fill(self.kwargs, index, port)
        if isinstance(source, EnvSpec):
            with gym_importable():
                creator = (
                    source.entry_point if callable(source.entry_point) else load_env_creator(str(source.entry_point))
                )
            # Gymnasium's passive checker breaks for good if the first reset fails, and resets here may fail.
            spec = dataclasses.replace(source, entry_point=functools.partial(create_plain, creator, render_mode))
            env = gymnasium.make(spec, self.max_episode_steps, disable_env_checker=True, **kwargs)
            env.unwrapped.spec = dataclasses.replace(env.unwrapped.spec or source, entry_point=source.entry_point)
            return env
        env = self._adapter(index, port) if self.typed_class() else create_plain(source, render_mode, **kwargs)
        return env if is_crowd(env) else self._limited(env)

    def typed_env(self, index: int = 0, port: int | None = None) -> Env:
        typed = self.typed_class()
        assert typed
        return create_typed(typed, self.connection_info(index, port), fill(self.kwargs, index, port))

    def unconnected_env(self) -> Env:
        """A typed Env to ask about messages. It has no connection, and so needs no address."""
        typed = self.typed_class()
        assert typed
        env = typed.__new__(typed)
        vars(env)["connection_class"] = lambda _: None
        env.__init__(self.connection_info(0, 0), **fill(self.kwargs, 0, 0))
        return env

    def wrap(self, env: gymnasium.Env) -> gymnasium.Env:
        if is_crowd(env) and (self.wrappers or self.max_episode_steps):
            return WrappedCrowd(env, lambda agent: self.wrap(self._limited(agent)))
        for wrapper in self.wrappers:
            env = apply_wrapper(wrapper, env)
        return env

    def _limited(self, env: gymnasium.Env) -> gymnasium.Env:
        return gymnasium.wrappers.TimeLimit(env, self.max_episode_steps) if self.max_episode_steps else env

    def _adapter(self, index: int, port: int | None) -> TypedAdapter:
        """Where the outside publishes its messages, this connects to learn them, and keeps that connection."""
        env = self.typed_env(index, port)
        if not lacks_messages(type(env)):
            return adapter_for(env, self.timeout_s, self.period_s)
        first = Session(env, self.timeout_s, self.period_s)
        first.awaits_client = not self.launch
        with contextlib.closing(first):
            env = self.with_published(first.introduce()).typed_env(index, port)
            if problems := schema_of(type(env)).problems:
                raise GymwireError("\n".join(problems))
            adapter = adapter_for(env, self.timeout_s, self.period_s)
            adapter.session.take_over(first)
        return adapter


def adapter_for(env: Env, timeout_s: float | None = None, period_s: float | None = None) -> TypedAdapter:
    if period_s:
        return RealTimeEnv(env, timeout_s, period_s)
    return ConnectedCrowd(env, timeout_s) if isinstance(env, MultiAgentEnv) else ConnectedEnv(env, timeout_s)


def apply_wrapper(wrapper: Any, env: gymnasium.Env) -> Any:
    """One entry of `env.wrappers`, around an env."""
    if isinstance(wrapper, str):
        wrapper = {"_target_": wrapper}
    if not (callable(wrapper) or (isinstance(wrapper, dict) and "_target_" in wrapper)):
        raise GymwireError(f"env.wrappers holds {wrapper!r}. Write each as {{_target_: module.Class}}.")
    if isinstance(wrapper, dict) and str(wrapper["_target_"]).startswith("gymnasium.wrappers.vector"):
        raise GymwireError(f"env.wrappers go around one agent's env, and {wrapper['_target_']} is for a vector env.")
    return wrapper(env) if callable(wrapper) else instantiate(wrapper, env)


def recipe_for(env: str | Callable[..., Any], **settings: Any) -> EnvRecipe:
    try:
        return EnvRecipe(id=env, **{key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        raise GymwireError(explain(error)) from None


def make(
    env: str | Callable[..., Any],
    connection: dict[str, Any] | None = None,
    *,
    kwargs: dict[str, Any] | None = None,
    wrappers: list[Any] | None = None,
    max_episode_steps: int | None = None,
    timeout_s: float | None = None,
    period_s: float | None = None,
    **more_kwargs: Any,
) -> gymnasium.Env:
    """A `gymnasium.Env` from an Env class, an old or new gym class, or any `env.id`.

    Other keyword arguments go to the constructor, as `kwargs` do.
    """
    return recipe_for(
        env,
        connection=connection,
        kwargs={**(kwargs or {}), **more_kwargs},
        wrappers=wrappers,
        max_episode_steps=max_episode_steps,
        timeout_s=timeout_s,
        period_s=period_s,
    ).build()


def fill(value: Any, index: int, port: int | None) -> Any:
    """Replace `%index%` and `%port%`. A value that is only the placeholder becomes a number."""
    if type(value) is dict:
        return {key: fill(item, index, port) for key, item in value.items()}
    if type(value) is list:
        return [fill(item, index, port) for item in value]
    for placeholder, number in (("%index%", index), ("%port%", port)):
        if isinstance(value, str) and placeholder in value:
            if number is None:
                raise GymwireError(
                    "%port% stands for the port of a launched simulator, but env.launch is null. "
                    "Give the running simulator's address, as in env.connection.url=ws://127.0.0.1:8765."
                )
            value = number if value == placeholder else value.replace(placeholder, str(number))
    return value


def _with_port(url: Any, port: int) -> str:
    parts = urlsplit(str(url))
    return parts._replace(netloc=f"{re.sub(r':\d*$', '', parts.netloc)}:{port}").geturl()


def _nth(endpoints: list[Any], index: int) -> Any:
    if not endpoints:
        raise GymwireError("env.connection has an empty list of endpoints.")
    return endpoints[index % len(endpoints)]
