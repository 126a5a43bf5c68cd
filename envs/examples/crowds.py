"""The same tasks with many agents on each connection, as `simulator.py --agents N` serves them."""

from .. import MultiAgentEnv
from .cartpole import CartPole
from .ledger import Ledger


class CartPoles(MultiAgentEnv, CartPole):
    """Each agent balances a pole of its own."""


class Ledgers(MultiAgentEnv, Ledger):
    """Each agent keeps a ledger of its own."""
