"""A person at the terminal as the outside world."""

from typing import ClassVar

from .connections.base import Connection
from .env import Env
from .messages import Action, ActionManager, Frame, Observe, ObserveManager
from .scrubbing import printable
from .threads import DaemonThread


@ObserveManager.register
class ConsoleInput(Observe):
    """A line that the person typed."""

    observe_type: ClassVar[str] = "console.input"
    text: str


@ActionManager.register
class ConsoleOutput(Action):
    """A line to show the person."""

    action_type: ClassVar[str] = "console.output"
    text: str


class ConsoleConnection(Connection):
    """A terminal, which prints each action and reads a line in reply. `connection_info`: optionally `prompt`."""

    queues_frames = False

    async def connect(self) -> None:
        self._thread = DaemonThread()

    def close(self) -> None:
        self._thread.stop()

    async def send(self, data: Frame) -> None:
        if data["action_type"] != "env.reset":
            print(printable(str(data.get("text", data))), flush=True)

    async def read(self) -> Frame:
        line = await self._thread.call(input, self._connection_info.get("prompt", "> "))
        return {"observe_type": ConsoleInput.observe_type, "text": line}


class ConsoleEnv(Env):
    """A conversation with whoever is at the terminal."""

    REGISTER_OBSERVES = [ConsoleInput]
    REGISTER_ACTIONS = [ConsoleOutput]
    connection_class = ConsoleConnection
    timeout_s = 3600
