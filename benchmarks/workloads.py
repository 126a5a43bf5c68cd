"""The workloads, and what measuring them takes in any virtual environment. Imports nothing from Gymwire."""

import contextlib
import json
import os
import time
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import psutil

WIRE, WIRE_PENDULUM, WIRE_CROWD, ENV_POOL = "wire", "wire pendulum", "wire crowd", "envpool:make_gymnasium"
LATENCY_MS = 20
# The variable that names a folder for the policy after each update.
SNAPSHOTS = "POLICY_SNAPSHOTS"


@dataclass
class Workload:
    env: str
    replicas: int
    # How many steps a peer runs. Gymwire runs `longer` times as many, so that both take a while.
    steps: int
    settings: dict[str, Any]
    peers: tuple[str, ...] = ("sb3", "sbx", "rllib")
    algo: str = "PPO"
    longer: int = 4
    # The task and the options of the simulator.
    simulator: tuple[Any, ...] = ("cartpole",)


WIDE = dict(n_steps=128, batch_size=2048, n_epochs=4)
DQN_ZOO = dict(learning_rate=2.3e-3, batch_size=64, buffer_size=100_000, learning_starts=1000, train_freq=256)
DQN_ZOO |= dict(target_update_interval=10, gradient_steps=128, exploration_fraction=0.16, exploration_final_eps=0.04)
DQN_ZOO |= dict(policy_kwargs=dict(net_arch=[256, 256]))

WORKLOADS = {
    "wire-64": Workload(WIRE, 64, 3 * 8192, WIDE, longer=2),
    "wire-256": Workload(WIRE, 256, 3 * 32768, WIDE, ("sb3", "sbx"), longer=2),
    "lstm-64": Workload(WIRE, 64, 8 * 2048, WIDE | dict(n_steps=32), ("sb3",), "RecurrentPPO", longer=2),
    "stock": Workload("CartPole-v1", 8, 3 * 16384, dict(n_steps=2048, batch_size=64, n_epochs=10)),
    "zoo": Workload("CartPole-v1", 8, 120 * 256, dict(n_steps=32, batch_size=256, n_epochs=20)),
    "wide": Workload("CartPole-v1", 64, 24 * 8192, WIDE),
    "dqn": Workload("CartPole-v1", 1, 48 * 256, DQN_ZOO, ("sb3",), "DQN", longer=2),
    "sac": Workload("Pendulum-v1", 1, 1600, dict(learning_rate=1e-3), ("sb3",), "SAC", longer=2),
    "images": Workload(
        "workloads:Pixels", 8, 8 * 1024, dict(n_steps=128, batch_size=256, n_epochs=4), ("sb3",), longer=1
    ),
    "atari": Workload(
        "workloads:breakout", 8, 5 * 1024, dict(n_steps=128, batch_size=256, n_epochs=4), ("sb3",), longer=1
    ),
    "vec-env": Workload(WIRE, 64, 3 * 8192, WIDE, ("sb3",), longer=1),
}

# With SB3's default settings, but for a smaller replay buffer of images.
UNTUNED = {
    "A2C": Workload("Acrobot-v1", 8, 24_000, {}, algo="A2C", longer=2),
    "A2C, 80 replicas": Workload("Acrobot-v1", 80, 100_000, {}, algo="A2C", longer=2),
    "DQN": Workload("MountainCar-v0", 1, 8000, {}, algo="DQN", longer=2),
    "DQN on images": Workload("workloads:Pixels", 1, 2000, dict(buffer_size=2000), algo="DQN", longer=1),
    "TD3": Workload("Pendulum-v1", 1, 1200, {}, algo="TD3", longer=1),
    "PPO, one replica": Workload("Pendulum-v1", 1, 5 * 2048, {}),
    "PPO on images": Workload("workloads:Pixels", 1, 3 * 2048, {}, longer=1),
}


UNEVEN = ("cartpole", "--slow-every", 8)
PACED = {
    "uneven-64": Workload(WIRE, 64, 6 * 8192, WIDE, longer=1, simulator=UNEVEN),
    "slow-reset-64": Workload(WIRE, 64, 7 * 8192, WIDE, longer=1, simulator=("treadmill", "--reset-ms", 2000)),
    "dqn-32": Workload(WIRE, 32, 24_000, {}, algo="DQN", longer=1),
    "sac-8": Workload(WIRE_PENDULUM, 8, 4800, {}, algo="SAC", longer=1, simulator=("pendulum",)),
}
# The Zoo's settings for CartPole, with its rollouts spread over more replicas.
CARTPOLE_ZOO = dict(n_steps=16, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8, learning_rate=1e-3)
LEARNING = {"learning": Workload(WIRE, 64, 160 * 1024, CARTPOLE_ZOO, longer=1, simulator=UNEVEN)}
AGENTS = 16
CROWDS = {
    "crowd-256": Workload(
        WIRE_CROWD, 16, 4 * 32768, WIDE, ("sb3",), longer=2, simulator=("cartpole", "--agents", AGENTS)
    ),
    "wide-vector": Workload(ENV_POOL, 64, 48 * 8192, WIDE, ("sbx",)),
}
ALL = WORKLOADS | UNTUNED | PACED | LEARNING | CROWDS


class Pixels(gymnasium.Env):
    """Move a square to the left edge of a 64x64 image."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.x, self.age = int(self.np_random.integers(8, 48)), 0
        return self._image(), {}

    def step(self, action: int) -> Any:
        self.x, self.age = min(self.x + (1 if action else -1), 56), self.age + 1
        return self._image(), -0.1, self.x == 0, self.age == 100, {}

    def _image(self) -> np.ndarray:
        image = np.zeros((64, 64, 3), np.uint8)
        image[28:36, self.x : self.x + 8] = 255
        return image


def breakout() -> gymnasium.Env:
    """Four stacked frames of 84x84."""
    game = gymnasium.make("ale_py:ALE/Breakout-v5", frameskip=1)
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(game), 4)


IMAGE_ENVS = {"workloads:Pixels": Pixels, "workloads:breakout": breakout}


class Recall(gymnasium.Env):
    """Name, five steps later, which of four signs the first observation showed. Without memory, 0.25 is the best."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (5,)), gymnasium.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.sign, self.age = int(self.np_random.integers(4)), 0
        return np.eye(5, dtype=np.float32)[self.sign], {}

    def step(self, action: int) -> Any:
        self.age += 1
        is_over = self.age > 5
        return np.float32([0, 0, 0, 0, self.age == 5]), float(is_over and action == self.sign), is_over, False, {}


class BlockingCartPole(gymnasium.Env):
    """The client that a user of SB3 would write for the simulator."""

    def __init__(self, url: str) -> None:
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
        self.action_space = gymnasium.spaces.Discrete(2)
        self.url, self.socket = url, None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        from websockets.sync.client import connect

        self.socket = self.socket or connect(self.url, compression=None, ping_interval=None, open_timeout=60)
        self.socket.send(json.dumps({"action_type": "env.reset", "seed": seed}))
        return self.receive()[0], {}

    def step(self, action: int) -> Any:
        self.push(action)
        return self.receive()

    def push(self, action: int) -> None:
        self.socket.send(json.dumps({"action_type": "cartpole.push", "direction": ("left", "right")[int(action)]}))

    def receive(self) -> Any:
        frame = json.loads(self.socket.recv())
        state = np.float32([frame[key] for key in ("x", "x_dot", "theta", "theta_dot")])
        return state, frame["reward"], frame["terminated"], frame["truncated"], {}


def memory_mib(root: psutil.Process) -> float:
    """The PSS of a process and all its descendants."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def cpu_s(root: psutil.Process) -> float:
    """The CPU time of a process and all its living descendants."""
    total = 0.0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


class Stopwatch:
    """A peer's speed from its first update to its last."""

    # Reading the CPU time of many processes is slow.
    CPU_EVERY_S = 2

    def __init__(self) -> None:
        self.times, self.cpu_times = list[tuple[int, float]](), list[tuple[int, float, float]]()

    def after_update(self, steps: int) -> None:
        if not self.times:
            self.memory = memory_mib(psutil.Process())
        if not self.times or time.perf_counter() > self.cpu_times[-1][2] + self.CPU_EVERY_S:
            self.cpu_times.append((steps, cpu_s(psutil.Process()), time.perf_counter()))
        self.times.append((steps, time.perf_counter()))

    def report(self) -> None:
        (steps, seconds), (cpu_steps, cpu_seconds, _) = (
            np.subtract(each[-1], each[0]).tolist() for each in (self.times, self.cpu_times)
        )
        figures = {"steps_per_second": steps / seconds, "memory_mib": self.memory}
        print(json.dumps(figures | {"cpu_s_per_step": cpu_seconds / max(cpu_steps, 1)}), flush=True)


def end_at_once() -> None:
    """An asynchronous peer's own way of ending takes as long as a run."""
    for child in psutil.Process().children(recursive=True):
        child.kill()
    os._exit(0)


def policy_layers(model: Any) -> list[Any]:
    """The weights and biases that SB3's `MlpPolicy` acts with."""
    return [*model.policy.mlp_extractor.policy_net.parameters(), *model.policy.action_net.parameters()]


def is_solved() -> bool:
    """Whether whoever reads the snapshots has seen enough."""
    return SNAPSHOTS in os.environ and os.path.exists(f"{os.environ[SNAPSHOTS]}/solved")


def keep_snapshot(parameters: list[Any]) -> None:
    if SNAPSHOTS in os.environ:
        path = f"{os.environ[SNAPSHOTS]}/{time.time():.3f}"
        with open(path, "wb") as file:
            np.savez(file, *(each.detach().numpy() for each in parameters))
        os.rename(path, f"{path}.npz")
