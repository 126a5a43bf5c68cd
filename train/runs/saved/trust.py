"""What loading a policy may import and build when nobody vouches for the run."""

import sys
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from ....envs.env import Env
from ....envs.errors import GymwireError

# Wrappers that only watch, and may write files. A policy acts the same without them.
RECORDERS = {"Monitor", "RecordEpisodeStatistics", "RecordVideo", "HumanRendering", "RenderCollection"}
_KINDS = (torch.nn.Module, torch.optim.Optimizer, gymnasium.Wrapper, gymnasium.Space, np.generic, Env)
_ADVICE = "If you trust this run, load it with trusted=True."


class PolicyPartsOnly:
    """A guard that admits the kinds of object that a policy is made of, and no code that came with the run."""

    def __init__(self, run: Path) -> None:
        self._run = run.resolve() if (run / "run.json").exists() else None
        self._has_algorithm = False

    def check_source(self, source: str) -> None:
        if source.endswith(".py"):
            places = [Path(source).expanduser()]
        else:
            modules = [
                Path(entry, *source.split(".")[: depth + 1])
                for entry in sys.path
                for depth in range(source.count(".") + 1)
            ]
            places = [place for module in modules for place in (module, *module.parent.glob(f"{module.name}.*"))]
        if self._run and any(place.exists() and place.resolve().is_relative_to(self._run) for place in places):
            raise GymwireError(f"The run names {source}, which is code inside its own folder. {_ADVICE}")
        if "__main__" in source and source != "__main__":
            raise GymwireError(f"The run names {source}, which is a program. {_ADVICE}")

    def check_object(self, path: str, found: Any) -> None:
        if isinstance(found, type) and issubclass(found, BaseAlgorithm) and not self._has_algorithm:
            # A second one, as an argument, could be given an env of the run's choosing.
            self._has_algorithm = True
            return
        is_part = isinstance(found, type) and issubclass(found, _KINDS)
        is_recorder = is_part and RECORDERS & {kind.__name__ for kind in found.__mro__}
        if is_recorder or not (is_part or isinstance(found, np.ufunc) or found is np.array):
            raise GymwireError(
                f"The run names {path}, which is no algorithm, network, optimiser, wrapper, space or Env. {_ADVICE}"
            )
