"""Replicas, rollout collection and the Ray pool."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .vec_env import RayVecEnv

__all__ = ["RayVecEnv"]


def __getattr__(name: str) -> Any:
    # On demand, because it imports torch, which most workers never need.
    if name == "RayVecEnv":
        from .vec_env import RayVecEnv

        return RayVecEnv
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
