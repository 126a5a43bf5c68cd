"""Spaces as JSON data, so that a saved policy needs no pickle."""

from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import GymwireError


def dump_space(space: Any) -> dict[str, Any]:
    """Goes by the class's name, so the spaces of the old `gym` package work too."""
    kinds = {ancestor.__name__ for ancestor in type(space).__mro__}
    if "Box" in kinds:
        low, high = (_compact(bound) for bound in (space.low, space.high))
        return {"kind": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": str(space.dtype)}
    if "Discrete" in kinds:
        return {"kind": "Discrete", "n": int(space.n), "start": int(getattr(space, "start", 0))}
    if "MultiDiscrete" in kinds:
        start = getattr(space, "start", np.zeros_like(space.nvec))
        return {"kind": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": start.tolist()}
    if "MultiBinary" in kinds:
        return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if "Tuple" in kinds:
        return {"kind": "Tuple", "spaces": [dump_space(part) for part in space.spaces]}
    if "Dict" in kinds:
        return {"kind": "Dict", "spaces": [[key, dump_space(part)] for key, part in space.spaces.items()]}
    raise GymwireError(
        f"A policy cannot use the space {space}. Use Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict."
    )


def load_space(data: dict[str, Any]) -> spaces.Space:
    match data["kind"]:
        case "Box":
            low, high = (np.full(data["shape"], np.array(data[side], data["dtype"])) for side in ("low", "high"))
            return spaces.Box(low, high, dtype=data["dtype"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Tuple":
            return spaces.Tuple(load_space(part) for part in data["spaces"])
        case _:
            return spaces.Dict([(key, load_space(part)) for key, part in data["spaces"]])


def _compact(bound: np.ndarray) -> Any:
    """One value if all are equal. Floats are written as text, because JSON has no infinity."""
    values = bound.ravel()[0] if bound.size and (bound == bound.ravel()[0]).all() else bound
    return np.asarray(values.astype(str) if bound.dtype.kind == "f" else values).tolist()
