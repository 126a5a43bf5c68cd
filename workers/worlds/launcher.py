"""A worker's launched simulators."""

import time
from collections.abc import Callable

from ...envs.errors import GymwireError
from ...envs.recipe import EnvRecipe
from .replica import LONGEST_PAUSE_S, Fault
from .simulators import Simulator


class Launcher:
    """The starter and stopper of a worker's simulators, which also keeps their output until the learner takes it."""

    def __init__(self, report: Callable[[Fault], None]) -> None:
        self._report = report
        self._simulators: list[Simulator] = []
        # Those that dial the run's one address. No replica can tell which of them it is talking to.
        self._unattached: list[Simulator] = []
        self._output: dict[str, str] = {}

    def launch(self, recipe: EnvRecipe, index: int, name: str) -> Simulator | None:
        """The simulator that a replica is to talk to and look after, if there is such a one."""
        if not recipe.launch:
            return None
        has_own_door = recipe.listens() and not recipe.has_one_door()
        simulator = Simulator(recipe.launch, index, name, recipe.open_door if has_own_door else None)
        self._simulators.append(simulator)
        if recipe.has_one_door():
            self._unattached.append(simulator)
            return None
        return simulator

    def revive(self, has_begun: bool) -> None:
        """Restart each unattached one that has failed. One that ends well may just have opened a page in a browser."""
        for simulator in self._unattached:
            if (code := simulator.exit_code()) and not has_begun:
                raise GymwireError(f"env.launch ended with code {code} before it answered. {simulator.last_words()}")
            if code and time.monotonic() - simulator.started_at > LONGEST_PAUSE_S:
                self._report(
                    Fault("simulator", simulator.name.replace("-", " "), f"the simulator ended with code {code}")
                )
                simulator.restart()

    def take_output(self) -> dict[str, str]:
        """By simulator."""
        for simulator in list(self._simulators):
            self._keep_output(simulator)
        output, self._output = self._output, {}
        return output

    def stop(self, only: Simulator | None = None) -> None:
        stopping = [only] if only else self._simulators
        self._simulators = [simulator for simulator in self._simulators if simulator not in stopping]
        self._unattached = [simulator for simulator in self._unattached if simulator not in stopping]
        for simulator in stopping:
            simulator.terminate()
        for simulator in stopping:
            simulator.stop()
            self._keep_output(simulator)

    def _keep_output(self, simulator: Simulator) -> None:
        if text := simulator.take_output():
            self._output[simulator.name] = self._output.get(simulator.name, "") + text
