"""One suite over RayVecEnv and SB3's DummyVecEnv, and what only RayVecEnv has to deal with."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import RescaleAction, TimeLimit
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toy_envs import Breaks, Dice

from gymwire.envs import ConnectionFault, GymwireError, make
from gymwire.envs.examples.cartpole import CartPole
from gymwire.envs.examples.ledger import Ledger
from gymwire.workers import RayVecEnv

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]


def episodes(env):
    env.seed(3)
    env.set_options([{"level": index} for index in range(env.num_envs)])
    env.action_space.seed(0)
    seen = [env.reset(), list(env.unwrapped.reset_infos)]
    for _ in range(30):
        observations, rewards, dones, infos = env.step(
            np.array([env.action_space.sample() for _ in range(env.num_envs)])
        )
        for info in infos:
            info.get("episode", {}).pop("t", None)
        rewards += 1
        seen.append((observations, rewards, dones, infos, rewards.dtype, dones.dtype, list(env.unwrapped.reset_infos)))
    return seen, env.reset(), env.unwrapped.reset_infos


def attributes(env):
    env.reset()
    env.set_attr("colour", "red", [4, 0])
    with pytest.raises(AttributeError):
        env.get_attr("colour")
    return (
        env.get_attr("colour", [0, 4]),
        env.get_attr("seeds", [3, 1, 3]),
        env.get_attr("age", -1),
        env.env_method("add", 1, second=2, indices=range(1, 4)),
        [env.has_attr(name) for name in ("add", "nothing")],
        [env.env_is_wrapped(wrapper) for wrapper in (TimeLimit, Monitor, RescaleAction)],
        (env.render_mode, env.metadata, env.get_images(), env.render()),
    )


def learning(env):
    model = PPO("MultiInputPolicy", env, n_steps=8, batch_size=40, n_epochs=1, seed=0).learn(80)
    rewards = [entry["r"] for entry in model.ep_info_buffer]
    return model.policy.parameters_to_vector(), rewards, evaluate_policy(model, env, 7)


def test_it_gives_the_results_of_dummy_vec_env():
    settings = {"kwargs": {"observed": "parts", "played": "box", "render_mode": "rgb_array"}, "max_episode_steps": 5}
    dummy = DummyVecEnv([lambda: Monitor(make(Dice, **settings))] * 5)
    with contextlib.closing(RayVecEnv(Dice, replicas=5, workers=2, **settings)) as ours:
        for suite in (episodes, attributes, learning):
            np.testing.assert_equal(suite(ours), suite(dummy), err_msg=suite.__name__)
        np.testing.assert_equal(*(episodes(VecNormalize(env, norm_obs_keys=["state"])) for env in (ours, dummy)))
    ours.close()
    with pytest.raises(GymwireError, match="closed"):
        ours.reset()


def test_a_typed_env_gives_the_results_of_dummy_vec_env(simulator):
    connection = {"url": simulator("cartpole", "--latency-ms", 1)}
    with contextlib.closing(RayVecEnv(CartPole, replicas=4, connection=connection)) as ours:
        np.testing.assert_equal(
            episodes(ours), episodes(DummyVecEnv([lambda: Monitor(make(CartPole, connection))] * 4))
        )


def test_a_fault_raises_instead_of_inventing_a_row_and_reset_goes_on(simulator):
    faults = rows = 0
    with contextlib.closing(RayVecEnv(Ledger, 4, connection={"url": simulator("ledger", "--drop", 0.03)})) as env:
        before = env.reset()
        while faults < 5 or rows < 20:
            try:
                after, _, dones, _ = env.step(np.full(4, 2))
            except ConnectionFault:
                faults += 1
                with pytest.raises(gymnasium.error.ResetNeeded):
                    env.step(np.full(4, 2))
                after = env.reset()
            else:
                rows += 1
                np.testing.assert_array_equal(after[~dones, :2], (before[:, :2] + np.array([0, 1]))[~dones])
            before = after


def test_a_dead_worker_is_replaced_and_reported(tmp_path):
    once = str(tmp_path / "died")
    with contextlib.closing(RayVecEnv(lambda: Breaks("die", at=1, once=once), replicas=2, workers=1)) as env:
        env.reset()
        with pytest.raises(ConnectionFault, match="Worker 0 was lost"):
            env.step(np.zeros(2, int))
        env.reset()
        assert env.step(np.zeros(2, int))[3][1]["age"] == 1
