"""A text task over TCP, in English and Chinese. Run as a program, this file is its simulator."""

import random
from typing import ClassVar, Literal

from .. import Action, Env, Observe, TcpConnection
from .serving import Episode, serve

TICKETS = 10
OPENINGS = ["", "Hello, ", "Please help: ", "你好 ", "请问", "麻烦看一下 "]
COMPLAINTS = {
    "billing": ["I was charged twice", "my invoice is wrong", "I want a refund", "我被重复扣款了", "发票金额不对"],
    "shipping": ["my parcel is late", "the box came crushed", "where is my order", "快递还没有到", "包裹送错地址了"],
    "account": ["I forgot my password", "I cannot log in", "change my email", "我忘记密码了", "账号无法登录"],
}


class Ticket(Observe):
    """What a customer wrote."""

    observe_type: ClassVar[str] = "helpdesk.ticket"
    text: str


class Route(Action):
    """Pass the ticket on."""

    action_type: ClassVar[str] = "helpdesk.route"
    desk: Literal["billing", "shipping", "account"]


class Helpdesk(Env):
    """Send each of ten tickets to the right desk, for a point each."""

    REGISTER_OBSERVES = [Ticket]
    REGISTER_ACTIONS = [Route]
    connection_class = TcpConnection


def world(rng: random.Random) -> Episode:
    """A queue of tickets."""
    reward = 0
    for step in range(TICKETS + 1):
        desk = rng.choice(list(COMPLAINTS))
        text = f"{rng.choice(OPENINGS)}{rng.choice(COMPLAINTS[desk])} #{rng.randrange(1000)}"
        route = yield {"observe_type": "helpdesk.ticket", "text": text, "reward": reward, "terminated": step == TICKETS}
        reward = int(route["desk"] == desk)


if __name__ == "__main__":
    serve(world)
