"""The cost of validating and encoding one message, by kind and size."""

import base64
import timeit
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import numpy as np
from harness import heading, row
from pydantic import BaseModel, Field, create_model
from pydantic_core import from_json, to_json

from gymwire.envs import Array, Audio, Env, Observe, WebSocketConnection
from gymwire.envs.examples.cartpole import Push
from gymwire.envs.spaces.schema import schema_of


class Tagged(Observe):
    observe_type: ClassVar[str] = "sample"


class Point(BaseModel):
    x: float = Field(ge=-1, le=1)
    y: float = Field(ge=-1, le=1)
    seen: bool


def packed(count: int, dtype: str) -> str:
    return base64.b64encode(np.random.default_rng(0).integers(0, 255, count).astype(dtype).tobytes()).decode()


def samples() -> Iterator[tuple[str, dict[str, tuple[Any, Any]]]]:
    """A label, and each field's type and value."""
    for size in (4, 40):
        yield f"{size} floats", {f"f{index}": (float, 0.123456) for index in range(size)}
    for size in (10, 100):
        points = [{"x": 0.5, "y": -0.25, "seen": True}] * size
        yield f"a list of {size} nested models", {"points": (Annotated[list[Point], Field(max_length=size)], points)}
    for size in (40, 400, 4000):
        yield f"{size} characters of text", {"text": (str, ("open 门 now " * size)[:size])}
    for seconds in (1, 10):
        yield (
            f"{seconds} s of 16 kHz audio",
            {"sound": (Annotated[np.ndarray, Audio(16_000, seconds)], packed(16_000 * seconds, "<i2"))},
        )
    for side in (64, 192, 592):
        yield (
            f"a {side}x{side}x3 image",
            {"image": (Annotated[np.ndarray, Array((side, side, 3), "uint8")], packed(side * side * 3, "u1"))},
        )


def microseconds(function: Any) -> float:
    count, _ = timeit.Timer(function).autorange()
    return min(timeit.repeat(function, number=count // 4 + 1, repeat=5)) / (count // 4 + 1) * 1e6


def measure(label: str, fields: dict[str, tuple[Any, Any]]) -> None:
    class Sample(Env):
        REGISTER_OBSERVES = [
            create_model("Sample", __base__=Tagged, **{name: kind for name, (kind, _) in fields.items()})
        ]
        REGISTER_ACTIONS = [Push]
        connection_class = WebSocketConnection

    env, encode = Sample({"url": "ws://127.0.0.1"}), schema_of(Sample).episode_encoder()
    frame = {"observe_type": "sample", "reward": 1.0, **{name: value for name, (_, value) in fields.items()}}
    payload = to_json(frame)
    costs = (
        microseconds(lambda: from_json(payload, cache_strings="keys")),
        microseconds(lambda: encode(env.parse(frame))),
    )
    row(label, f"{len(payload):,}", *(f"{cost:,.1f}" for cost in costs))


if __name__ == "__main__":
    heading("Message", "Bytes", "Parsing JSON, µs", "Validating and encoding, µs")
    for sample in samples():
        measure(*sample)
