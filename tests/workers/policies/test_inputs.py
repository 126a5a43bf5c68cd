"""What the network is shown: normalised from the first step, and images as images."""

import shutil
from typing import Annotated

import numpy as np
import pytest
import torch
from guessing import BRIEFLY, GUESS, LEARN, NETWORK, Coin, CoinServer, NameTheCoin, Picture
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from support import ROOT, evaluated, resumed, summary_of, train
from toys import Spy, spy

from gymwire.envs import Array, GymwireError
from gymwire.envs.adapters.fitting import fit
from gymwire.train import load_policy

pytestmark = pytest.mark.slow

FAR = (GUESS, "env.kwargs={middle:500,spread:100}", "normalize=true")


@pytest.mark.parametrize("replicas", [1, 8])
def test_the_first_rollout_is_normalised(replicas):
    train(*FAR, f"env.replicas={replicas}", "algo.n_steps=256", "algo.n_epochs=1", "steps=1", "eval.episodes=0", spy())
    seen = Spy.last.rollouts[0].observations
    assert abs(np.median(seen)) < 0.3 and (np.abs(seen) < 3).mean() > 0.97
    assert Spy.last.model.get_vec_normalize_env().obs_rms.count == pytest.approx(257 * replicas)


def test_one_rollout_with_sb3s_defaults_solves_the_task():
    assert train(*FAR, "steps=16384")["eval_mean_reward"] >= 19


def test_a_rollout_in_parts_joins_up_under_faults():
    with CoinServer() as server:
        server.drops = lambda steps: steps > 200 and steps % 9 == 0
        train(*server.overrides, *BRIEFLY, "algo.gamma=0", "normalize=true", "eval.episodes=0", spy())
    (buffer,), steps = Spy.last.rollouts, Spy.last.steps
    dones = np.array([step["dones"] for step in steps])
    np.testing.assert_array_equal(buffer.episode_starts[1:], dones[:-1])
    np.testing.assert_array_equal(buffer.observations[1:], [step["new_obs"] for step in steps[:-1]])
    assert dones.sum() > 20
    for step in steps:
        assert ["terminal_observation" in info for info in step["infos"]] == step["dones"].tolist()


class Sees(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        Sees.space, self.layer = space, torch.nn.Linear(1, 4)

    def forward(self, seen):
        seen = next(part for part in seen.values() if part.dim() > 2) if isinstance(seen, dict) else seen
        return self.layer(seen.flatten(1).mean(1, keepdim=True))


class SmallCnn(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = torch.nn.Conv2d(3, 4, 7)

    def forward(self, seen):
        return self.layer(seen).flatten(1)


def picture(shape, key="null"):
    return "env.id=guessing:Picture", f"env.kwargs={{shape:{list(shape)},key:{key}}}"


def test_a_small_image_trains_through_the_users_cnn():
    summary = train(*picture((7, 7, 3)), *LEARN, "algo.policy=CnnPolicy", f"{NETWORK}={__name__}.SmallCnn")
    assert summary["eval_mean_reward"] == evaluated("run=run")["eval_mean_reward"] == 20


@pytest.mark.parametrize(
    ("shape", "key", "expected"),
    [((7, 7, 3), "null", (3, 7, 7)), ((7, 7, 3), "camera", (3, 7, 7)), ((4, 36, 36, 1), "null", (4, 36, 36, 1))],
)
def test_the_users_network_gets_the_space_that_sb3_would_give_it(shape, key, expected):
    train(*picture(shape, key), *BRIEFLY, f"{NETWORK}={__name__}.Sees")
    assert (Sees.space if key == "null" else Sees.space[key]) == spaces.Box(0, 255, expected, np.uint8)
    assert load_policy("run").act(Picture(shape, None if key == "null" else key).reset()[0]) in (0, 1)


@pytest.mark.parametrize(
    ("shape", "key", "policy", "expected"),
    [
        ((4, 36, 40, 1), "null", "ActorCriticCnnPolicy", (4, 36, 40)),
        ((2, 36, 40, 3), "null", "ActorCriticCnnPolicy", (6, 36, 40)),
        ((2, 3, 36, 40), "null", "ActorCriticCnnPolicy", (6, 36, 40)),
        ((36, 40), "null", "ActorCriticCnnPolicy", (1, 36, 40)),
        ((4, 36, 40, 1), "camera", "MultiInputActorCriticPolicy", (4, 36, 40)),
        ((7, 7, 3), "null", "ActorCriticPolicy", (3, 7, 7)),
        ((7, 7, 3), "camera", "ActorCriticPolicy", (147,)),
    ],
)
def test_sb3s_own_networks_get_a_cnn_for_every_image_that_it_fits(shape, key, policy, expected):
    train(*picture(shape, key), *BRIEFLY, "steps=32", "env.replicas=1", "eval.episodes=1")
    loaded = load_policy("run")
    space = loaded.model.observation_space
    assert (type(loaded.model.policy).__name__, (space.shape or space[key].shape)) == (policy, expected)
    assert loaded.act(Picture(shape, None if key == "null" else key).reset()[0]) in (0, 1)


@pytest.mark.parametrize(
    ("shape", "network", "expected"),
    [((7, 7, 3), [f"{NETWORK}={__name__}.Sees"], (3, 7, 7)), ((2, 36, 36, 1), [], (2, 36, 36))],
)
def test_a_message_can_declare_such_pixels_an_image(shape, network, expected, monkeypatch):
    class Shot(Coin):
        camera: Annotated[np.ndarray, Array(shape, "uint8", image=True)] = np.zeros(shape, np.uint8)

    monkeypatch.setitem(globals(), "Filmed", type("Filmed", (NameTheCoin,), {"REGISTER_OBSERVES": [Shot]}))
    with CoinServer() as server:
        train(*server.overrides, f"env.id={__name__}:Filmed", *BRIEFLY, "steps=32", "env.replicas=1", *network)
    policy = load_policy("run")
    assert policy.model.observation_space["Shot/camera"].shape == expected
    assert policy.act(Shot(side=0, age=0)).side in (0, 1)


def test_sb3s_cnn_on_a_small_image_is_refused_in_words():
    with pytest.raises(GymwireError, match=r"at least 36x36.*\(7, 7, 3\)"):
        train(*picture((7, 7, 3)), "algo.policy=CnnPolicy")


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 4), st.sampled_from([1, 3]), st.integers(36, 40), st.integers(36, 40))
def test_each_channel_of_each_stacked_frame_stays_a_whole_picture(frames, channels, height, width):
    env = fit(Picture((frames, height, width, channels)))
    stack = np.random.default_rng(0).integers(256, size=(frames, height, width, channels), dtype=np.uint8)
    pictures = [frame[..., channel] for frame in stack for channel in range(channels)]
    np.testing.assert_array_equal(env.observation(stack), pictures)


@pytest.mark.parametrize(("name", "shape"), [("small-image", (48,)), ("stacked", (1, 36, 36, 1))])
def test_a_run_of_format_1_keeps_its_layout(name, shape):
    shutil.copytree(ROOT / f"tests/fixtures/run-format-1-{name}", "run")
    assert evaluated("run=run")["eval_rewards"] == summary_of("run")["eval_rewards"]
    assert resumed("steps=128")["steps"] == 128 and load_policy("run").model.observation_space.shape == shape
