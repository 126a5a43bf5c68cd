"""Envs whose replicas are not equally fast."""

import asyncio
from typing import ClassVar, Literal

from gymwire.envs import Action, Connection, Env, Observe


class Sign(Observe):
    observe_type: ClassVar[str] = "sign"
    shown: float


class Press(Action):
    action_type: ClassVar[str] = "press"
    button: Literal[0, 1]


class Delayed(Connection):
    """Replicas 3, 7, ... take four times as long. So do all but the first if `most_are_slow`.

    Replica `hangs` never answers its thirtieth request. Those in `die` fail from then on, whenever they connect.
    """

    queues_frames = False
    dead: ClassVar[set[int]] = set()

    async def connect(self):
        self.index, self.requests = self._connection_info["index"], 0

    def close(self):
        pass

    async def send(self, data):
        self.requests += 1
        self.age, self.button = self.age + 1 if "button" in data else 0, data.get("button")

    async def read(self):
        info = self._connection_info
        is_slow = self.index > 0 if info.get("most_are_slow") else self.index % 4 == 3
        if self.index in info.get("die", ()) and (self.requests == 30 or self.index in self.dead):
            self.dead.add(self.index)
            raise ConnectionResetError("the machine is gone")
        hangs = self.index == info.get("hangs") and self.requests == 30
        await asyncio.sleep(3600 if hangs else info.get("delay_s", 0.002) * (4 if is_slow else 1))
        # The slow replicas want the other button. Unless they show it, only the pay can tip the choice their way.
        is_shown = info.get("shows", True)
        pay = (self.button == is_slow) * (8 if is_slow and not is_shown else 1)
        return {"observe_type": "sign", "shown": is_slow and is_shown, "reward": pay, "terminated": self.age == 10}


class Uneven(Env):
    REGISTER_OBSERVES = [Sign]
    REGISTER_ACTIONS = [Press]
    connection_class = Delayed


UNEVEN = ("env.id=paced:Uneven", "env.connection.index=%index%", "env.replicas=8")
