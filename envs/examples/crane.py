"""A control task with nested messages and mixed actions. Run as a program, this file is its simulator."""

import math
import random
from typing import ClassVar, Literal

from pydantic import BaseModel, Field

from .. import Action, Env, Observe, ProcessConnection
from .serving import Episode, serve

STEPS = 20


class Point(BaseModel):
    """A place in the yard."""

    x: float = Field(ge=-1, le=1)
    y: float = Field(ge=-1, le=1)


class Motor(BaseModel):
    """What one motor is told to do."""

    direction: Literal["back", "forward"]
    power: float = Field(ge=0, le=1)


class Yard(Observe):
    """Where the hook and the crate are, seen from above."""

    observe_type: ClassVar[str] = "crane.yard"
    hook: Point
    crate: Point


class Drive(Action):
    """Run the motor of each axis."""

    action_type: ClassVar[str] = "crane.drive"
    x: Motor
    y: Motor


class Crane(Env):
    """Bring a gantry crane's hook over a crate and hold it there."""

    REGISTER_OBSERVES = [Yard]
    REGISTER_ACTIONS = [Drive]
    connection_class = ProcessConnection

    def reward(self, observe: Yard, action: Drive) -> float:
        return -math.hypot(observe.hook.x - observe.crate.x, observe.hook.y - observe.crate.y)


def world(rng: random.Random) -> Episode:
    """A yard with one crane and one crate."""
    hook, crate = ({axis: rng.uniform(-1, 1) for axis in "xy"} for _ in range(2))
    for step in range(STEPS + 1):
        drive = yield {"observe_type": "crane.yard", "hook": hook, "crate": crate, "truncated": step == STEPS}
        for axis in "xy":
            speed = drive[axis]["power"] * (0.3 if drive[axis]["direction"] == "forward" else -0.3)
            hook[axis] = min(max(hook[axis] + speed, -1), 1)


if __name__ == "__main__":
    serve(world)
