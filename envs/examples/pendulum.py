"""Pendulum over a WebSocket. `simulator.py` is its other side."""

from typing import ClassVar

from pydantic import Field

from .. import Action, Env, Observe, WebSocketConnection


class Swing(Observe):
    """The rod's angle from upright, and its angular speed."""

    observe_type: ClassVar[str] = "pendulum.state"
    cos: float
    sin: float
    speed: float


class Turn(Action):
    """Turn the rod at its pivot."""

    action_type: ClassVar[str] = "pendulum.turn"
    torque: float = Field(ge=-2, le=2)


class Pendulum(Env):
    """Swing a rod up, and hold it there."""

    REGISTER_OBSERVES = [Swing]
    REGISTER_ACTIONS = [Turn]
    connection_class = WebSocketConnection
