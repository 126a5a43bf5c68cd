"""CartPole over a WebSocket. `simulator.py` is its other side."""

from typing import ClassVar, Literal

from .. import Action, Env, Observe, WebSocketConnection


class CartState(Observe):
    """The cart's position and the pole's angle, with their rates of change."""

    observe_type: ClassVar[str] = "cartpole.state"
    x: float
    x_dot: float
    theta: float
    theta_dot: float


class Push(Action):
    """Push the cart."""

    action_type: ClassVar[str] = "cartpole.push"
    direction: Literal["left", "right"]


class CartPole(Env):
    """Keep a pole upright on a cart."""

    REGISTER_OBSERVES = [CartState]
    REGISTER_ACTIONS = [Push]
    connection_class = WebSocketConnection
