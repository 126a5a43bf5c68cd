"""Gymwire's core, under the import path that the tutorial uses."""

from gymwire.envs import (  # pyright: ignore[reportMissingImports]
    Action,
    ActionManager,
    Connection,
    ConsoleEnv,
    Env,
    Observe,
    ObserveManager,
)

__all__ = ["Action", "ActionManager", "Connection", "ConsoleEnv", "Env", "Observe", "ObserveManager"]
