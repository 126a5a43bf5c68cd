"""Calling what `env.id` names, with its arguments checked, and taking what it returns as a Gymnasium env."""

from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from .adapters.old_gym import modernise
from .crowds.petting_zoo import as_crowd, is_petting_zoo
from .crowds.vector import VectorCrowd
from .env import Env
from .errors import GymwireError, suggest
from .signatures import signature


def create_typed(env_class: type[Env], connection_info: dict[str, Any], kwargs: dict[str, Any]) -> Env:
    _check_arguments(env_class, kwargs, _connection_parameter(env_class, kwargs))
    return env_class(connection_info, **kwargs)


def create_plain(creator: Callable[..., Any], wanted_render_mode: str | None, /, **kwargs: Any) -> gymnasium.Env:
    if wanted_render_mode and "render_mode" in signature(creator).parameters:
        kwargs["render_mode"] = wanted_render_mode
    _check_arguments(creator, kwargs)
    env = creator(**kwargs)
    if isinstance(env, Env):
        raise GymwireError(
            f"env.id makes a {type(env).__name__}, which is a typed Env. Name the class itself in env.id, "
            "and give its settings as env.connection and env.kwargs."
        )
    if hasattr(env, "step_wait") and not isinstance(env, VectorEnv):
        raise GymwireError("env.id makes a VecEnv of SB3's. Name one env, and set env.replicas.")
    if isinstance(env, VectorEnv):
        return VectorCrowd(env)
    if is_petting_zoo(env):
        return as_crowd(env)
    if missing := [name for name in ("reset", "step", "observation_space", "action_space") if not hasattr(env, name)]:
        raise GymwireError(f"{type(env).__name__} is not an environment: it has no {missing[0]}.")
    return modernise(env, wanted_render_mode)


def _connection_parameter(env_class: Callable[..., Any], kwargs: dict[str, Any]) -> str:
    """The name of the constructor's first parameter, unless that is plainly meant for something else."""
    first = next(iter(signature(env_class).parameters.values()), None)
    if (
        first is None
        or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD)
        or first.name in kwargs
        or not (first.default is first.empty or isinstance(first.default, dict | None))
    ):
        raise GymwireError(
            f"{env_class.__name__}.__init__ gets env.connection as its first argument. Declare it as "
            "__init__(self, connection_info=None, ...), and call super().__init__(connection_info)."
        )
    return first.name


def _check_arguments(creator: Callable[..., Any], kwargs: dict[str, Any], supplied: str | None = None) -> None:
    parameters = {name: each for name, each in signature(creator).parameters.items() if name != supplied}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in kwargs.keys() - parameters.keys():
            raise GymwireError(f"The env has no argument env.kwargs.{key}. {suggest(key, parameters)}")
    for name, parameter in parameters.items():
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_named and parameter.default is parameter.empty and name not in kwargs:
            raise GymwireError(f"The env's argument {name} has no default. Set env.kwargs.{name}.")
