"""Gymnasium envs, old gym envs, wrappers and blocking envs."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from plain_envs import SPACES, AnySpace, Walk
from support import SHARED, rows_of, train

from gymwire.envs import ConnectionFault, GymwireError, make
from gymwire.envs.adapters.fitting import fit
from gymwire.envs.recipe import recipe_for
from gymwire.train import load_policy

TINY = "env.replicas=2", "steps=32", "algo.n_steps=16", "algo.batch_size=32", "algo.n_epochs=1", "eval.episodes=2"
OBSERVABLE = [name for name in SPACES if name != "text"]
PLAYABLE = [name for name in OBSERVABLE if name != "unbounded" and "image" not in name]

OLD = """
import gym
import numpy as np
from gym import spaces
from gym.utils import seeding

class Old(gym.Env):
    metadata = {"render.modes": ["rgb_array"]}
    observation_space, action_space = spaces.Box(0, 1, (2,), np.float64), spaces.Discrete(2)

    def seed(self, seed=None):
        self.np_random, _ = seeding.np_random(seed)

    def reset(self):
        self.steps = 0
        return self.np_random.random(2)

    def step(self, action):
        self.steps += 1
        done = self.steps == 5
        return self.np_random.random(2), 1, done, {"TimeLimit.truncated": True} if done and action else {}

    def render(self, mode="human"):
        return mode
"""
HALF_OLD = OLD.replace("reset(self)", "reset(self, seed=None)").replace("render.modes", "render_modes")
DIALECTS = {
    "gym": OLD,
    "gymnasium": OLD.replace("import gym\n", "import gymnasium as gym\n").replace("from gym", "from gymnasium"),
    "no base class": OLD.replace("(gym.Env)", ""),
    "seeded reset": HALF_OLD.replace('(self, mode="human")', "(self)").replace("return mode", "return 'rgb_array'"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_old_gym_env_is_seeded_ended_and_rendered_as_a_new_one(dialect):
    Path("old.py").write_text(DIALECTS[dialect])
    env = recipe_for("old.py:Old", max_episode_steps=9).build(render_mode="rgb_array")
    first, again, other = (env.reset(seed=seed)[0].tolist() for seed in (1, 1, 2))
    assert first == again != other
    for action, ending in [(0, (True, False)), (1, (False, True))]:
        env.reset()
        assert [env.step(action)[2:4] for _ in range(5)] == [(False, False)] * 4 + [ending]
    assert env.render() == "rgb_array"
    assert "gym" not in sys.modules


def test_old_gym_envs_can_be_built_on_many_threads_at_once():
    Path("old.py").write_text(OLD)
    with ThreadPoolExecutor(8) as pool:
        assert len({type(env.env) for env in pool.map(make, ["old.py:Old"] * 64)}) == 1


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "seeds").is_dir(), reason="needs shared/seeds")
@pytest.mark.parametrize("package", ["gym", "gymnasium"])
def test_the_gym_tutorials_env_trains_unchanged(package):
    code = "import gym\n" + next(SHARED.glob("seeds/000_*.txt")).read_text("utf-8").partition("import gym\n")[2]
    code = code.replace("import gym\n", f"import {package} as gym\n").replace("from gym", f"from {package}")
    # The web page that it was saved from indents with no-break spaces.
    Path("tutorial.py").write_text(code.replace("\xa0", " "))
    summary = train("env.id=tutorial.py:my_env", "env.max_episode_steps=8", *TINY)
    assert (summary["steps"], summary["eval_mean_length"]) == (32, 8)


@pytest.mark.parametrize("name", PLAYABLE)
def test_a_fitted_space_loses_no_observation_and_emits_only_valid_actions(name):
    env = fit(AnySpace(name, name))
    env.action_space.seed(0)
    seen = [env.reset()[0]] + [env.step(env.action_space.sample())[0] for _ in range(40)]
    assert all(observation in env.observation_space for observation in seen)
    assert len({str(observation) for observation in seen}) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", OBSERVABLE)
def test_every_space_trains_as_observation_and_as_action(name):
    played = name if name in PLAYABLE else "discrete"
    summary = train("env.id=plain_envs:AnySpace", f"env.kwargs.observed={name}", f"env.kwargs.played={played}", *TINY)
    assert (summary["steps"], summary["eval_mean_reward"]) == (32, 5)
    assert load_policy("run").act(SPACES[name].sample()) in SPACES[played]


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "name"), [("dqn", "discrete_start"), ("sac", "nested"), ("td3", "box")])
def test_off_policy_algorithms_take_fitted_spaces(algo, name):
    spaces = f"env.kwargs.observed={name}", f"env.kwargs.played={name}"
    small = "steps=32", "algo.learning_starts=16", "algo.batch_size=8", "algo.buffer_size=64", "eval.episodes=1"
    assert train("env.id=plain_envs:AnySpace", f"algo={algo}", *spaces, *small)["eval_mean_reward"] == 5


@pytest.mark.parametrize(
    ("observed", "played", "complaint"),
    [("box", "unbounded", "has no bounds"), ("text", "box", "cannot use the space")],
)
def test_a_space_that_no_policy_can_use_is_refused(observed, played, complaint):
    with pytest.raises(GymwireError, match=complaint):
        fit(AnySpace(observed, played))


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo", [TINY, ("algo=dqn", "steps=64", "env.replicas=2", "algo.learning_starts=8", "algo.buffer_size=99")]
)
def test_an_env_that_reuses_its_array_gives_the_same_weights_as_one_that_copies(algo):
    weights = []
    for reuse in ("true", "false"):
        env = "env.id=plain_envs:Walk", f"env.kwargs.reuse={reuse}", "env.max_episode_steps=3"
        train(*env, *algo, output=f"run-{reuse}")
        weights.append(load_policy(f"run-{reuse}").model.policy.parameters_to_vector())
    assert np.array_equal(*weights)


@pytest.mark.slow
def test_an_env_that_never_ends_is_scored_and_the_user_is_told(capsys):
    assert train("env.id=plain_envs:Walk", *TINY)["eval_mean_reward"] == 10_000
    assert "env.max_episode_steps" in capsys.readouterr().out


@pytest.mark.slow
def test_blocking_replicas_step_at_the_same_time():
    overrides = "env.id=plain_envs:Meeting", "env.blocking=true", "env.replicas=4", "steps=64", "eval.episodes=0"
    assert train(*TINY, *overrides)["steps"] == 64


def test_a_blocking_step_that_hangs_is_a_fault_and_closing_ends_it():
    closed = threading.Event()

    class Hanging(Walk):
        def step(self, action):
            closed.wait()

        def close(self):
            closed.set()

    with recipe_for(Hanging, blocking=True, timeout_s=0.3).build() as env:
        env.reset()
        with pytest.raises(ConnectionFault, match="no reply"):
            env.step(0)
    assert closed.is_set()


def test_a_blocking_env_that_failed_is_closed_on_its_own_thread():
    threads = []

    class Dropping(Walk):
        def step(self, action):
            threads.append(threading.current_thread())
            raise BrokenPipeError

        def close(self):
            threads.append(threading.current_thread())

    with recipe_for(Dropping, blocking=True).build() as env, pytest.raises(ConnectionFault):
        env.step(0)
    assert threads[0] is threads[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        ["env.id=CartPole-v1"],
        ["env.id=plain_envs:Walk"],
        ["env.id=plain_envs:Walk", "env.blocking=true"],
        ["env.id=old.py:Old", "env.blocking=true"],
        ["env=cartpole_ws"],
    ],
    ids=" ".join,
)
def test_wrappers_apply_to_every_kind_of_env(env):
    Path("old.py").write_text(OLD)
    stack = "{_target_: gymnasium.wrappers.FrameStackObservation, stack_size: 3}"
    summary = train(*env, f"env.wrappers=[plain_envs.Doubled, {stack}]", "env.max_episode_steps=4", *TINY)
    assert (summary["eval_mean_reward"], summary["eval_mean_wrapped_reward"]) == (4, 8)
    assert {(row["reward"], row["wrapped_reward"]) for row in rows_of("run/episodes.csv")} == {("4.0", "8.0")}
    assert load_policy("run").model.observation_space.shape[0] == 3


@pytest.mark.parametrize(
    ("env", "settings", "complaint"),
    [
        ("CartPol-v1", {}, "Did you mean CartPole-v1"),
        ("plain_envs:Wolk", {}, "Did you mean Walk"),
        ("absent.py:Walk", {}, "no file"),
        ("absent:Walk", {}, "no module"),
        ("threading:Event", {}, "not an environment"),
        ("plain_envs:Walk", {"resue": True}, "Did you mean reuse"),
        ("plain_envs:Walk", {"wrappers": [3]}, "_target_"),
        ("plain_envs:Walk", {"wrappers": ["gymnasium.wrappers.TimeLimit"]}, "max_episode_steps"),
    ],
)
def test_an_env_that_cannot_be_built_is_explained(env, settings, complaint):
    with pytest.raises(GymwireError, match=complaint):
        make(env, **settings)


def test_a_module_can_register_the_id_that_follows_it(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", None)
    del gymnasium.registry["Mine-v0"]
    Path("mine.py").write_text(
        "import gymnasium\ngymnasium.register('Mine-v0', 'plain_envs:Walk', max_episode_steps=1)"
    )
    env = make("mine:Mine-v0")
    env.reset()
    assert env.step(0)[3]


def test_an_envs_annotations_may_name_what_only_a_type_checker_imports():
    class Annotated(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def __init__(self, level: Unimported = 1):  # noqa: F821
            self.level = level

        def reset(self, *, seed=None, options: Unimported = None):  # noqa: F821
            return self.level, {}

    assert make(Annotated, level=0).reset()[0] == 0
