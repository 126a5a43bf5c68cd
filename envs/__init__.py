"""Typed environments behind a connection, and their Gymnasium form. Imports no Ray, torch or Hydra."""

from .adapters.adapter import ConnectedEnv
from .connections.base import Connection
from .connections.http import HttpConnection
from .connections.mqtt import MqttConnection
from .connections.process import ProcessConnection
from .connections.tcp import TcpConnection
from .connections.websocket import WebSocketConnection
from .console import ConsoleConnection, ConsoleEnv, ConsoleInput, ConsoleOutput
from .env import Env, MultiAgentEnv
from .errors import ConnectionFault, GymwireError, IllegalAction, ProtocolError
from .manual_play import play
from .messages import Action, ActionManager, Observe, ObserveManager
from .recipe import make
from .spaces.arrays import Array, Audio
from .spaces.codec import Ignore
from .spaces.text import Encoder, Text

__all__ = [
    "Action",
    "ActionManager",
    "Array",
    "Audio",
    "ConnectedEnv",
    "Connection",
    "ConnectionFault",
    "ConsoleConnection",
    "ConsoleEnv",
    "ConsoleInput",
    "ConsoleOutput",
    "Encoder",
    "Env",
    "GymwireError",
    "HttpConnection",
    "Ignore",
    "IllegalAction",
    "MqttConnection",
    "MultiAgentEnv",
    "Observe",
    "ObserveManager",
    "ProcessConnection",
    "ProtocolError",
    "TcpConnection",
    "Text",
    "WebSocketConnection",
    "make",
    "play",
]
