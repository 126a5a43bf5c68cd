"""The `algo` section, checked against the algorithm's own signature."""

import copy
import importlib.util
import inspect
import math
import re
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces
from pydantic import ConfigDict, TypeAdapter, ValidationError
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from ...envs.errors import GymwireError, brief, suggest
from ...envs.imports import NotFound, instantiate, locate
from ...envs.signatures import signature
from ...envs.spaces.arrays import MIN_IMAGE_SIDE, is_image
from ...workers.internals.sb3_internals import WITHOUT_SETUP
from ...workers.libraries import extends_contrib
from .settings import plainly
from .spaces_only import SpacesOnlyEnv

NO_CONTRIB = "{} comes with sb3-contrib, which is not installed: run pip install 'sb3-contrib==2.9.*'."

_CORE = (PPO, A2C, DQN, SAC, TD3, DDPG)
_SET_ELSEWHERE = {
    "seed": "Set seed.",
    "device": "Set device.",
    "env": "Set env.id.",
    "tensorboard_log": "Events go to the run folder.",
}
# SB3 takes any number for these, and then hangs, fails far from the cause or learns nonsense.
_RANGES = {
    **dict.fromkeys(("n_steps", "batch_size", "n_epochs", "buffer_size", "train_freq", "policy_delay"), (1, math.inf)),
    **dict.fromkeys(("gamma", "gae_lambda", "tau", "exploration_initial_eps", "exploration_final_eps"), (0, 1)),
    **dict.fromkeys(("learning_rate", "clip_range", "learning_starts", "max_grad_norm"), (0, math.inf)),
    "target_update_interval": (1, math.inf),
}


class Algorithm:
    """An algorithm's class, with the arguments that the config gives it."""

    def __init__(self, section: dict[str, Any]) -> None:
        self.section, target = section, str(section["_target_"])
        if target.startswith("sb3_contrib") and not importlib.util.find_spec("sb3_contrib"):
            raise GymwireError(NO_CONTRIB.format(re.split("[.:]", target)[-1]))
        try:
            self.cls: Any = locate(target)
        except NotFound as error:
            raise GymwireError(f"algo: {error}") from None
        if not (isinstance(self.cls, type) and issubclass(self.cls, BaseAlgorithm)):
            raise GymwireError(f"algo: {section['_target_']} is not a Stable-Baselines3 algorithm.")
        self.name, self.honours_masks = self.cls.__name__, extends_contrib(self.cls, "MaskablePPO")
        if inspect.isabstract(self.cls):
            raise GymwireError(f"algo: {self.name} cannot run, since it lacks {min(self.cls.__abstractmethods__)}.")
        if extends_contrib(self.cls, "ARS"):
            raise GymwireError(
                f"algo: {self.name} cannot run here. It plays whole episodes with many policies of its own, and "
                "Gymwire's workers act with one."
            )
        self._given = {
            key: value for key, value in section.items() if key not in ("_target_", "policy", "action_noise")
        }
        for key in section.keys() & _SET_ELSEWHERE.keys():
            raise GymwireError(f"algo.{key} cannot be set. {_SET_ELSEWHERE[key]}")
        _check_names(self.cls, section.keys() - {"_target_"}, "algo")
        self._given = _checked(self.cls, self._given, "algo")

    def arguments(self, env: VecEnv) -> dict[str, Any]:
        """The constructor's arguments for an env, but for `env`, `seed` and `device`."""
        arguments = {**copy.deepcopy(self._given), "policy": self._policy_class(env.observation_space)}
        if policy_kwargs := arguments.get("policy_kwargs"):
            _check_names(arguments["policy"], policy_kwargs, "algo.policy_kwargs")
            arguments["policy_kwargs"] = _checked(arguments["policy"], policy_kwargs, "algo.policy_kwargs")
        if noise := self.section.get("action_noise"):
            arguments["action_noise"] = _action_noise(noise, env.action_space)
        if issubclass(self.cls, OffPolicyAlgorithm):
            # A row of n replicas is n transitions, and deserves n times the updates.
            default = _parameters(self.cls).get("gradient_steps")
            if default and default.default > 0:
                arguments.setdefault("gradient_steps", default.default * env.num_envs)
        return arguments

    def check_legal_actions(self, env_name: str | None) -> None:
        """`env_name` is that of an Env which defines them, if there is one."""
        if env_name and not self.honours_masks:
            raise GymwireError(f"{self.name} cannot keep to {env_name}.legal_actions. Use algo=maskable_ppo.")

    def check_fit(self, stand_in: SpacesOnlyEnv) -> Any:
        """Returns a model that has not been set up."""
        if not _accepts(self.cls, stand_in):
            others = ", ".join(f"algo={cls.__name__.lower()}" for cls in _CORE if _accepts(cls, stand_in))
            raise GymwireError(f"{self.name} cannot output actions in {stand_in.action_space}. These can: {others}.")
        env = stand_in.vectorised()
        with warnings.catch_warnings(action="ignore"):
            return self.construct(env=env, **WITHOUT_SETUP, **self.arguments(env))

    def construct(self, **arguments: Any) -> Any:
        try:
            return self.cls(**arguments)
        except (AssertionError, ValueError, NotImplementedError, MemoryError) as error:
            raise GymwireError(f"{self.name} refuses these algo settings: {error}") from None

    def _policy_class(self, observed: spaces.Space) -> Any:
        aliases = self.cls.policy_aliases
        named = self.section.get("policy")
        if named is None:
            family = "MultiInput" if isinstance(observed, spaces.Dict) else "Cnn" if _fits_cnn(observed) else "Mlp"
            named = next((alias for alias in aliases if alias.startswith(family)), f"{family}Policy")
        if named in aliases:
            if isinstance(observed, spaces.Dict) != named.startswith("MultiInput"):
                raise GymwireError(
                    f"algo.policy={named} cannot take {observed}. Leave it out, and the right one is used."
                )
            has_own_extractor = "features_extractor_class" in (self.section.get("policy_kwargs") or {})
            if named.startswith("Cnn") and is_image_space(observed) and not (has_own_extractor or _fits_cnn(observed)):
                raise GymwireError(
                    f"SB3's CNN needs images of at least {MIN_IMAGE_SIDE}x{MIN_IMAGE_SIDE}, and these are "
                    f"{observed.shape}. Leave algo.policy out, or set algo.policy_kwargs.features_extractor_class."
                )
            return aliases[named]
        if not any(mark in str(named) for mark in ".:"):
            raise GymwireError(f"{self.name} has no algo.policy={named}. {suggest(named, aliases)}")
        return locate(named)


def _fits_cnn(observed: spaces.Space) -> bool:
    return is_image_space(observed) and is_image(observed.shape or (), observed.dtype)


def _accepts(cls: Any, stand_in: SpacesOnlyEnv) -> bool:
    try:
        cls(object, stand_in.vectorised(), **WITHOUT_SETUP)
    except AssertionError as error:
        return "action spaces" not in str(error)
    except TypeError:
        pass  # It needs other arguments, and will say so when it gets the user's.
    return True


def _parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The named parameters of a constructor, and of those that it hands its `**kwargs` to."""
    found: dict[str, inspect.Parameter] = {}
    for ancestor in cls.__mro__[:-1]:
        if "__init__" in vars(ancestor):
            parameters = list(signature(ancestor.__init__).parameters.values())[1:]
            found = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} | found
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return found


def _check_names(cls: type, names: Collection[str], prefix: str) -> None:
    known = [name for name in _parameters(cls) if not name.startswith("_")]
    for name in names:
        if name not in known:
            advice = suggest("learning_rate" if name == "lr" else name, known).replace(
                "Did you mean ", f"Did you mean {prefix}."
            )
            raise GymwireError(f"{cls.__name__} has no {prefix}.{name}. {advice}")


def _checked(cls: type, given: dict[str, Any], prefix: str) -> dict[str, Any]:
    checked = {}
    for name, written in given.items():
        annotation = _parameters(cls)[name].annotation
        try:
            value = _revive(name, written)
            if annotation is not inspect.Parameter.empty and not isinstance(annotation, str):
                adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
                # It is not complete if the annotation names what only a type checker imports.
                value = adapter.validate_python(value) if adapter.pydantic_complete else value
        except NotFound as error:
            raise GymwireError(f"{prefix}.{name}: {error}") from None
        except ValueError as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
            raise GymwireError(f"{prefix}.{name} cannot be {brief(written)}: {plainly(reason)}") from None
        low, high = _RANGES.get(name, (-math.inf, math.inf))
        if isinstance(value, int | float) and not low <= value <= high:
            limit = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise GymwireError(f"{prefix}.{name} cannot be {value}: it should be {limit}.")
        checked[name] = value
    return checked


def _revive(name: str, value: Any) -> Any:
    """YAML's stand-ins for objects: `lin_3e-4`, a class by its import path, and `_target_`."""
    if isinstance(value, str) and value.startswith("lin_"):
        return LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
    if isinstance(value, str) and name.endswith(("_class", "_fn")):
        return locate(
            value if "." in value or ":" in value else f"torch.{'optim' if 'optim' in name else 'nn'}.{value}"
        )
    if isinstance(value, dict) and not value.keys() & {"_target_", "_object_"}:
        return {key: _revive(str(key), item) for key, item in value.items()}
    return instantiate(value)


def _action_noise(written: Any, space: spaces.Space) -> Any:
    """`mean` (0 by default) and `sigma` may be single numbers."""
    example = "{_target_: stable_baselines3.common.noise.NormalActionNoise, sigma: 0.1}"
    if not (isinstance(written, dict) and "_target_" in written):
        raise GymwireError(f"Write algo.action_noise as {example}.")
    arguments = {"mean": 0.0, **written} if "sigma" in written else dict(written)
    for name in arguments.keys() & {"mean", "sigma", "initial_noise"}:
        try:
            arguments[name] = np.full(space.shape or (), np.array(arguments[name], float))
        except ValueError:
            raise GymwireError(f"algo.action_noise.{name} must be one number, or one for each in {space}.") from None
    return instantiate(arguments)
