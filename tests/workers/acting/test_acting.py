"""Workers act as SB3's policy would: the same most likely action, the same distribution, the same exploration."""

import pickle

import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import obs_as_tensor
from support import train
from toy_envs import Dice, Mimic
from toys import Spy, spy

from gymwire.envs import GymwireError
from gymwire.train import load_policy
from gymwire.train.config.algorithm import Algorithm
from gymwire.train.learners.build import build_model
from gymwire.workers.acting.actor import Actor
from gymwire.workers.batches import each, setter, take
from gymwire.workers.policies.probing import ActingStyle, RecentObservations
from gymwire.workers.policies.weight_source import WeightSource

SAMPLES = 4000
CASES = [
    ("PPO", "vector", "discrete", {}),
    ("PPO", "index", "multi", {}),
    ("A2C", "parts", "binary", {}),
    ("PPO", "vector", "box", {"policy_kwargs": {"log_std_init": -1}}),
    ("PPO", "vector", "box", {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": -2}}),
    ("SAC", "vector", "box", {}),
    ("SAC", "vector", "box", {"use_sde": True}),
]
DETERMINISTIC = [
    ("DQN", "dict", "discrete", {"buffer_size": 1}),
    ("TD3", "image", "box", {"buffer_size": 1}),
    ("PPO", "vector", "box", {"policy_kwargs": {"features_extractor_class": "toys.Unusual"}}),
    ("PPO", "vector", "box", {"policy_kwargs": {"features_extractor_class": "toys.Branching"}}),
]


def actor_and_model(name, observed, played, settings, rows):
    """The actor is made first and gets its weights later, as in training."""
    env = make_vec_env(Dice, 5, env_kwargs={"observed": observed, "played": played})
    model = build_model(Algorithm({"_target_": f"stable_baselines3.{name}", **settings}), env, True, 0, "cpu")
    sample = RecentObservations(env.reset())
    publisher = WeightSource(model, ActingStyle(rows), sample, lambda plan, *check: Actor(plan, 1).agrees(*check))
    publisher.weights()
    actor = Actor(pickle.loads(pickle.dumps(publisher.plan)), rows)
    assert (publisher.path == "traced") == ("Branching" not in str(settings))
    for parameter in model.policy.parameters():
        parameter.data += torch.randn_like(parameter) * (0.3 if parameter.dim() == 1 else 0.02)
    seen = model.env.reset()
    actor.load(publisher.weights())
    return actor, model, model.get_vec_normalize_env().get_original_obs(), seen


@pytest.mark.parametrize(("name", "observed", "played", "settings"), CASES + DETERMINISTIC)
def test_without_noise_the_action_is_sb3s_deterministic_one(name, observed, played, settings):
    actor, model, raw, seen = actor_and_model(name, observed, played, settings, 5)
    setter(actor.observations)(slice(None), raw)
    actor.act(range(5))
    expected, _ = model.predict(seen, deterministic=True)
    np.testing.assert_allclose([actor.for_env(action) for action in actor.actions], expected, atol=1e-4)


@pytest.mark.parametrize(("name", "observed", "played", "settings"), CASES)
def test_samples_follow_sb3s_distribution(name, observed, played, settings):
    actor, model, raw, seen = actor_and_model(name, observed, played, settings, SAMPLES)
    setter(actor.observations)(slice(None), take(raw, 0))
    actor.noise[:] = getattr(np.random.default_rng(0), actor.plan.noise.distribution)(size=actor.noise.shape)
    actor.act(range(SAMPLES))
    if model.use_sde:
        model.policy.reset_noise(SAMPLES)
    with torch.no_grad():
        expected = model.policy._predict(
            obs_as_tensor(each(lambda part: part[:1].repeat(SAMPLES, 0), seen), "cpu")
        ).numpy()
    # Kolmogorov-Smirnov, at a level that chance passes once in a million.
    for ours, theirs in zip(
        *(np.sort(part.reshape(SAMPLES, -1), 0).T for part in (actor.actions, expected)), strict=True
    ):
        assert ours[0] < ours[-1]
        assert np.abs(ours.searchsorted(theirs, "right") - theirs.searchsorted(theirs, "right")).max() / SAMPLES < 0.06


def quirky(quirk):
    return f"algo.policy_kwargs={{features_extractor_class:toys.Quirky,features_extractor_kwargs:{{quirk:'{quirk}'}}}}"


def test_workers_get_a_buffer_that_the_network_assigns_anew(capsys):
    train("env.id=toy_envs:Dice", "algo=a2c", "steps=1200", "eval.episodes=1", quirky("assigns a buffer"), spy())
    learned, loaded = (model.policy.features_extractor.mean for model in (Spy.last.model, load_policy("run").model))
    assert loaded.all() and loaded.tolist() == learned.tolist()
    assert "Updates from here on: torch (the policy cannot be traced: it assigns" in capsys.readouterr().out


@pytest.mark.parametrize("traced", [True, False])
def test_a_network_need_not_be_defined_on_zeros(traced):
    overrides = ("env.id=toy_envs:Dice", "algo=a2c", "steps=80", "eval.episodes=2", f"traced={traced}")
    assert train(*overrides, quirky("undefined on zeros"))["acting"] == "traced"


def deviations(*overrides):
    """How far each stored action is from the policy's own, as [step, replica, ...]. Nothing is learned."""
    train(
        "env.id=toy_envs:Dice",
        "eval.episodes=0",
        "algo.gradient_steps=0",
        "algo.train_freq=25",
        "steps=4000",
        *overrides,
        spy(),
    )
    model = Spy.last.model
    buffer = model.replay_buffer
    observations, actions = buffer.observations[: buffer.pos], buffer.actions[: buffer.pos]
    own = model.policy._predict(torch.tensor(observations).flatten(0, 1), deterministic=True).detach().numpy()
    return actions - own.reshape(actions.shape), buffer.dones[: buffer.pos]


def test_dqn_is_random_in_warm_up_and_then_follows_its_epsilon_schedule():
    schedule = ("algo.exploration_fraction=0.5", "algo.exploration_initial_eps=0.6", "algo.exploration_final_eps=0")
    off, _ = deviations("algo=dqn", "algo.learning_starts=800", *schedule)
    # A random action is the policy's own one time in three.
    assert (off[:100] != 0).mean() == pytest.approx(2 / 3, abs=0.06)
    assert (off[100:250] != 0).mean() == pytest.approx(0.18 * 2 / 3, abs=0.04)
    assert not off[250:].any()


def test_action_noise_is_each_replicas_own_and_starts_again_with_each_episode():
    noise = "{_target_:stable_baselines3.common.noise.OrnsteinUhlenbeckActionNoise,sigma:0.3}"
    off, dones = deviations("algo=td3", "env.kwargs.played=box", "algo.learning_starts=0", f"algo.action_noise={noise}")
    assert off[1:][dones[:-1] == 1].std() == pytest.approx(0.03, rel=0.1)
    assert (off[1:] - off[:-1])[dones[:-1] == 0].std() == pytest.approx(0.03, rel=0.1)
    assert off.std() > 0.045
    assert abs(np.corrcoef(off[:, 0, 0], off[:, 1, 0])[0, 1]) < 0.3


@pytest.mark.parametrize(
    ("overrides", "ratio"),
    [(["algo=dqn"], 0.25), (["algo=dqn", "env.replicas=1"], 0.25), (["algo=dqn", "algo.gradient_steps=2"], 1 / 16)],
)
def test_updates_per_transition_do_not_fall_with_more_replicas(overrides, ratio, capsys):
    train("env.id=toy_envs:Dice", "steps=256", "algo.learning_starts=0", "eval.episodes=0", spy(), *overrides)
    assert Spy.last.model._n_updates == 256 * ratio
    assert f"{ratio:g} updates per transition" in capsys.readouterr().out


def test_training_by_episodes_needs_one_replica_and_keeps_gsdes_noise_for_an_episode():
    overrides = ("env.id=toy_envs:Dice", "env.kwargs.played=box", "algo=sac", "algo.train_freq=[1,episode]", "steps=8")
    with pytest.raises(GymwireError, match=r"only with env\.replicas=1"):
        train(*overrides)
    still = ("env.id=test_acting:Still", "~env.kwargs", "algo.use_sde_at_warmup=true", "algo.gradient_steps=0")
    assert train(*overrides, *still, "env.replicas=1", "algo.use_sde=true", "steps=20", spy())["acting"] == "traced"
    episodes = Spy.last.model.replay_buffer.actions[:20].reshape(4, 5)
    assert (episodes == episodes[:, :1]).all() and len(set(episodes[:, 0])) == 4


class Still(Mimic):
    def __init__(self):
        super().__init__(continuous=True)

    def _next(self):
        self.side = 1
        return np.float32([1])
