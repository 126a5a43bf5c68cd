"""`gymwire play`."""

import contextlib

from ...envs.adapters.adapter import TypedAdapter
from ...envs.errors import GymwireError
from ...envs.manual_play import drive
from ...workers.worker import Worker
from ...workers.worlds.spec import ReplicaSpec
from ..config.preflight import users_code
from .arguments import read_job


def main(words: list[str]) -> int:
    settings = read_job(words).configs()[0].settings
    with users_code("env.id"):
        if not settings.env.typed_class():
            raise GymwireError(f"play drives a typed Env, and env.id={settings.env.id} is a plain Gymnasium one.")
    bare = settings.env.model_copy(update={"wrappers": [], "max_episode_steps": None})
    with contextlib.closing(Worker(0, range(1), lambda: None)) as worker:
        worker.start(ReplicaSpec(bare, (settings.seed,), layout=None))
        worker.replicas[0].begin()
        env = worker.replicas[0].env.unwrapped
        assert isinstance(env, TypedAdapter)
        drive(env, worker.replicas[0].observation)
    return 0
