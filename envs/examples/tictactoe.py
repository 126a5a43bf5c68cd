"""A board game with legal moves, against a random opponent. Run as a program, this file is its simulator."""

import random
from typing import ClassVar, Literal

from pydantic import Field

from .. import Action, Env, Observe, TcpConnection
from .serving import Episode, serve

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


class Board(Observe):
    """The nine cells, row by row. The agent is x, and it is its turn."""

    observe_type: ClassVar[str] = "tictactoe.board"
    cells: list[Literal["", "x", "o"]] = Field(min_length=9, max_length=9)


class Mark(Action):
    """Put an x in a cell."""

    action_type: ClassVar[str] = "tictactoe.mark"
    row: int = Field(ge=0, le=2)
    column: int = Field(ge=0, le=2)


class TicTacToe(Env):
    """Get three in a line. A win pays 1, a draw 0 and a loss -1."""

    REGISTER_OBSERVES = [Board]
    REGISTER_ACTIONS = [Mark]
    connection_class = TcpConnection

    def legal_actions(self, observe: Board) -> list[Mark]:
        return [Mark(row=at // 3, column=at % 3) for at, cell in enumerate(observe.cells) if not cell]


def world(rng: random.Random) -> Episode:
    """A game against an opponent that marks any free cell, and begins half the time."""
    cells, reward = [""] * 9, 0
    player = rng.choice("xo")
    while not reward and "" in cells:
        if player == "x":
            mark = yield {"observe_type": "tictactoe.board", "cells": cells, "reward": 0}
            at = 3 * mark["row"] + mark["column"]
            if cells[at]:
                raise ValueError(f"{mark} is illegal on {cells}")
        else:
            at = rng.choice([at for at, cell in enumerate(cells) if not cell])
        cells[at] = player
        if any(all(cells[at] == player for at in line) for line in LINES):
            reward = 1 if player == "x" else -1
        player = "o" if player == "x" else "x"
    yield {"observe_type": "tictactoe.board", "cells": cells, "reward": reward, "terminated": True}


if __name__ == "__main__":
    serve(world)
