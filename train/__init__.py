"""Settings, learners, run folders, evaluation and submission."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .policy import Policy, load_policy

__all__ = ["Policy", "load_policy"]


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` and config errors do not wait for torch.
    if name in __all__:
        from . import policy

        return getattr(policy, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
