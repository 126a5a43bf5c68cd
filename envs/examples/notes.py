"""An audio task over TCP. Run as a program, this file is its simulator."""

import base64
import random
from typing import Annotated, ClassVar, Literal

import numpy as np

from .. import Action, Audio, Env, Observe, TcpConnection
from .serving import Episode, serve

NOTES = 10
SAMPLE_RATE, SECONDS = 8000, 0.1
HERTZ = {"C": 523.25, "E": 659.26, "G": 783.99, "B": 987.77}


class Sound(Observe):
    """A note, among noise."""

    observe_type: ClassVar[str] = "notes.sound"
    wave: Annotated[np.ndarray, Audio(SAMPLE_RATE, SECONDS)]


class Guess(Action):
    """Name the note."""

    action_type: ClassVar[str] = "notes.guess"
    note: Literal["C", "E", "G", "B"]


class Notes(Env):
    """Name each of ten notes by ear, for a point each."""

    REGISTER_OBSERVES = [Sound]
    REGISTER_ACTIONS = [Guess]
    connection_class = TcpConnection


def world(rng: random.Random) -> Episode:
    """A player whose loudness varies, sent as 16-bit PCM."""
    times, noise = np.arange(SAMPLE_RATE * SECONDS) / SAMPLE_RATE, np.random.default_rng(rng.getrandbits(32))
    reward = 0
    for step in range(NOTES + 1):
        note = rng.choice(list(HERTZ))
        samples = rng.uniform(0.2, 0.8) * np.sin(2 * np.pi * HERTZ[note] * times) + noise.normal(0, 0.01, len(times))
        wave = base64.b64encode((samples * 32767).astype("<i2").tobytes()).decode()
        guess = yield {"observe_type": "notes.sound", "wave": wave, "reward": reward, "terminated": step == NOTES}
        reward = int(guess["note"] == note)


if __name__ == "__main__":
    serve(world)
