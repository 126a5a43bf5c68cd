"""The methods that a user's Env may define, and the mistakes that are often made in them."""

import inspect
from collections.abc import Callable
from typing import Any

from ..env import Env, MultiAgentEnv, has_own
from ..errors import GymwireError
from ..imports import names_in
from ..signatures import signature


def _calls(env: Env, name: str) -> bool:
    methods = inspect.getmembers(type(env), inspect.isfunction)
    return any(name in names_in(inspect.unwrap(method).__code__) for _, method in methods)


def check_methods(env: Env) -> None:
    if not hasattr(env, "connection"):
        raise GymwireError(f"{type(env).__name__}.__init__ must call super().__init__(connection_info).")
    if (
        hook_of(env, "done")
        and not (hook_of(env, "terminated") or _calls(env, "done"))
        and not has_own(type(env), "step")
    ):
        raise GymwireError(
            f"{type(env).__name__}.done would never be called. Name it terminated (the episode is over) "
            "or truncated (it ran out of time)."
        )
    for name, parameters in (("legal_actions", ["self", "observe"]), ("safe_action", ["self"])):
        try:
            if hook := hook_of(env, name):
                signature(hook).bind(*parameters[1:])
        except TypeError:
            raise GymwireError(f"Declare {type(env).__name__}.{name} as {name}({', '.join(parameters)}).") from None
    if isinstance(env, MultiAgentEnv) and not has_own(type(env), "step"):
        for action in (each for each in env.REGISTER_ACTIONS if "agent" in each.model_fields):
            raise GymwireError(f"{action.__name__}.agent would hide the agent's name on the wire. Rename the field.")
    for owner, names in ((env, ("connect", "reset", "step", "let_go")), (env.connection, ("connect", "read", "send"))):
        hook_of(owner, "close")
        for name in names:
            method = getattr(owner, name)
            if not any(map(inspect.iscoroutinefunction, (method, inspect.unwrap(method)))):
                raise GymwireError(f"{type(owner).__name__}.{name} must be declared with async def.")


def hook_of(owner: object, name: str) -> Callable[..., Any] | None:
    hook = getattr(owner, name, None)
    if inspect.iscoroutinefunction(hook):
        raise GymwireError(f"{type(owner).__name__}.{name} must be a plain method, not an async one.")
    return hook if callable(hook) else None
