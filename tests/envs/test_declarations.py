"""A mistake in how an env is declared is explained, and what only looks like one works."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from peers import Canned, Count, InProcess, OverTcp, OverWebSocket, count
from plain_envs import Dialling, Walk

from gymwire.envs import Array, GymwireError, make


def first_observation(observe, **fields):
    env_class = type("Mine", (InProcess,), {"REGISTER_OBSERVES": [observe]})
    with make(env_class, {"frames": [count(**fields)]}) as env:
        return env.reset()[0].tolist()


def test_an_array_with_an_infinite_bound_is_not_scaled():
    class Ranges(Count):
        metres: Annotated[np.ndarray, Array(2, low=0, high=np.inf)]

    assert first_observation(Ranges, metres=[3, 4]) == [0, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"shape": (-1, 2)}, "fixed shape"), ({"shape": 2, "low": np.zeros(2)}, "low must be one number")],
)
def test_an_array_without_one_shape_and_range_is_refused(arguments, expected):
    with pytest.raises(GymwireError, match=expected):
        Array(**arguments)


def test_a_default_of_none_makes_an_observed_field_optional():
    class Sparse(Count):
        x: float = None
        on: bool = None
        name: str = None
        pair: Annotated[np.ndarray, Array(2)] = None

    assert not any(first_observation(Sparse))
    assert first_observation(Sparse, x=5, on=True)[:5] == [0, 1, 5, 1, 1]


async def asynchronous(self):
    pass


@pytest.mark.parametrize(
    ("of_env", "of_connection", "expected"),
    [
        ({"reset": lambda self, seed: count()}, {}, "Mine.reset must be declared with async def"),
        ({}, {"read": lambda self: count()}, "Line.read must be declared with async def"),
        ({}, {"close": asynchronous}, "Line.close must be a plain method"),
        ({"__init__": lambda self, target=21: None}, {}, "gets env.connection as its first argument"),
        ({"__init__": lambda self, connection_info, target: None}, {}, "Set env.kwargs.target"),
    ],
)
def test_a_method_of_the_wrong_kind_is_named(of_env, of_connection, expected):
    with pytest.raises(GymwireError, match=expected):
        make(type("Mine", (InProcess,), {"connection_class": type("Line", (Canned,), of_connection), **of_env}))


@pytest.mark.parametrize(
    ("env", "connection", "expected"),
    [
        (lambda: InProcess(), None, "Name the class"),
        (Dialling, None, "Set env.kwargs.port"),
        (Walk, {"port": 1}, "env.kwargs"),
        (OverTcp, {"url": "tcp://127.0.0.1:1", "port": 2}, "port would be ignored"),
        (OverWebSocket, {"url": "127.0.0.1/?key=hunter2"}, r"not 127.0.0.1/\?key=<redacted>"),
        (OverWebSocket, {"ulr": "ws://127.0.0.1"}, "Did you mean url"),
        (OverWebSocket, {"url": "ws://127.0.0.1", "header": {}}, "Did you mean headers"),
    ],
)
def test_a_setting_that_is_missing_or_would_be_ignored_is_named(env, connection, expected):
    with pytest.raises(GymwireError, match=expected):
        make(env, connection)


def test_a_key_that_shares_a_word_with_ours_is_left_for_the_env():
    assert make(OverWebSocket, {"url": "ws://127.0.0.1", "key_file": "a", "log_file": "b"})


def test_a_file_with_relative_imports_is_pointed_to_its_module():
    Path("worlds").mkdir()
    Path("worlds/mine.py").write_text("from . import parts")
    with pytest.raises(GymwireError, match=r"worlds\.mine:"):
        make("worlds/mine.py:Mine")


def test_a_half_migrated_env_is_told_what_to_return_and_a_sound_one_is_checked_once():
    class Half(Walk):
        def reset(self, *, seed=None, options=None):
            return self.place

        def step(self, action):
            return self.place, 0, False, {}

    with pytest.raises(GymwireError, match=r"reset must return \(observation, info\)"):
        make(Half).reset()
    with pytest.raises(GymwireError, match=r"step must return .*terminated, truncated"):
        make(Half).step(0)
    env = make(Walk)
    env.step(0)
    assert env.step.__func__ is Walk.step
