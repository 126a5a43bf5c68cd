"""Every setting, with its type, default and meaning."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticUndefined

from ...envs.adapters.fitting import Layout
from ...envs.errors import GymwireError, brief, suggest
from ...envs.recipe import ENDPOINT_KEYS, EnvRecipe
from ...workers.hosts.base import Placement

DEFAULT_ALGORITHM, MASKED_ALGORITHM = "stable_baselines3.PPO", "sb3_contrib.MaskablePPO"
_CONNECTION_KEYS = [f"env.connection.{key}" for key in ENDPOINT_KEYS]


class Section(BaseModel):
    """A group of settings, which refuses keys that it does not know."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class EnvSettings(EnvRecipe):
    """The `env` section."""

    id: str = Field(description=EnvRecipe.model_fields["id"].description)  # pyright: ignore
    replicas: int = Field(default=8, ge=1, le=65_536, description="environments in total, shared among the workers")


class RaySettings(Section):
    """The `ray` section."""

    address: str | None = Field(default=None, description="a running cluster to use (null: start a private one)")


class EvalSettings(Section):
    """The `eval` section."""

    episodes: int = Field(default=20, ge=0, le=1_000_000, description="episodes per evaluation (0: none)")
    every: int = Field(default=0, ge=0, description="steps between evaluations (0: only at the end)")
    seed: int = Field(default=1_000_000, ge=0, description="the first episode's seed; the others count up from it")
    max_steps: int = Field(default=10_000, ge=1, description="where an episode is stopped if the env has no time limit")
    borrow: bool | None = Field(
        default=None, description="evaluate on the training connections (null: where a second might share a world)"
    )


class CheckpointSettings(Section):
    """The `checkpoint` section."""

    every_s: float = Field(default=60, ge=0, description="seconds between checkpoints")
    keep: int = Field(default=3, ge=1, description="how many of the newest to keep")


class Settings(Section):
    """The whole config of a job."""

    env: EnvSettings
    algo: dict[str, Any] = Field(
        default={"_target_": DEFAULT_ALGORITHM}, description="algo.<name> is any argument of the SB3 algorithm"
    )
    steps: int = Field(default=100_000, ge=1, description="environment steps to train for, in whole rollouts")
    seed: int = Field(default=0, ge=0, lt=2**32, description="seeds the policy, the replicas and their exploration")
    normalize: bool = Field(default=False, description="normalise observations and rewards, as SB3's VecNormalize does")
    pace: Literal["even", "free"] | None = Field(
        default=None,
        description="even: repeatable; free: nobody waits (null: even, but free in real time and for others' clients)",
    )
    device: str = Field(default="auto", description="the learner's device: auto, cpu, cuda or cuda:N")
    traced: bool = Field(
        default=True, description="replay a recording of each update where that is faster than SB3's own"
    )
    callbacks: list[dict[str, Any]] = Field(default=[], description="SB3 callbacks, as [{_target_: module.Class}]")
    output: str | None = Field(default=None, description="the run folder, which must be new (null: one under runs/)")
    storage: str | None = Field(default=None, description="a URL to mirror the run folder to, such as s3://bucket/run")
    workers: Placement = Placement()
    ray: RaySettings = RaySettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        kinds = ("auto", "cpu", "cuda", "mps")
        if device.rstrip("0123456789").removesuffix(":") not in kinds:
            raise ValueError(f"there is no such device. {suggest(device, kinds)}".removesuffix("."))
        return device

    @model_validator(mode="after")
    def _choose_pace(self) -> Self:
        env = self.env
        self.pace = self.pace or ("free" if env.period_s or (env.asks_to_listen() and not env.launch) else "even")
        return self

    def layout(self) -> Layout:
        """Whether the observations go to one of SB3's networks that may have a CNN, or to the user's choice."""
        extractor = self.algo.get("policy_kwargs")
        extractor = extractor.get("features_extractor_class") if isinstance(extractor, dict) else None
        is_stock_extractor = extractor is None or "stable_baselines3" in str(extractor)
        is_stock_policy = str(self.algo.get("policy") or "Cnn").startswith(("Cnn", "MultiInput"))
        return "stock" if is_stock_extractor and is_stock_policy else "own"


class StoredConfig(NamedTuple):
    """A config without its secrets: all of it as YAML, and the sections that a saved policy holds."""

    text: str
    algo: dict[str, Any]
    wrappers: list[Any]
    kwargs: dict[str, Any]
    connection: Any


def fields_of(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """The dotted key, default and description of each setting."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from fields_of(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, None if field.default is PydanticUndefined else field.default, field.description or ""


def validate[S: BaseModel](model: type[S], values: dict[str, Any], other_keys: tuple[str, ...] = ()) -> S:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        keys = [key for key, _, _ in fields_of(model)]
        sentences: dict[str, str] = {}
        for problem in error.errors():
            path = ".".join(map(str, problem["loc"]))
            key = next((key for key in keys if f"{path}.".startswith(f"{key}.")), path)
            if problem["type"] == "extra_forbidden":
                value = problem["input"]
                while isinstance(value, dict) and value:
                    name, value = next(iter(value.items()))
                    key += f".{name}"
                sentence = f"There is no setting {key}. {_nearest_key(key, [*keys, *_CONNECTION_KEYS, *other_keys])}"
            elif problem["type"] == "missing":
                sentence = f"{key} must be set."
            else:
                value = "that" if key.startswith("env.connection") else brief(problem["input"])
                sentence = f"{key} cannot be {value}: {plainly(problem['msg'])}"
            sentences.setdefault(key, sentence)
        raise GymwireError("\n".join(sentences.values())) from None


def plainly(message: str) -> str:
    """One of pydantic's messages, as the end of a sentence."""
    message = message.removeprefix("Value error, ").replace("Input should", "it should")
    return message if message.endswith("?") else f"{message}."


def _nearest_key(key: str, keys: list[str]) -> str:
    name = key.rpartition(".")[2]
    same_name = [known for known in keys if known.rpartition(".")[2] == name]
    if same_name:
        return f"Did you mean {' or '.join(same_name)}?"
    return suggest(key, keys, otherwise="--help lists them all.")
