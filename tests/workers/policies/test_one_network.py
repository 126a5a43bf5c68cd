"""Whatever acts computes what the learner's policy computes, or the run stops and says why."""

import json
import random
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from guessing import BRIEFLY, GUESS, LEARN, NETWORK, Guess
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from support import callback, evaluated, play, resumed, train
from toys import Spy, spy

from gymwire.envs import GymwireError
from gymwire.train import load_policy
from gymwire.workers.policies.network_state import ObjectState, restore_state, state_of

pytestmark = pytest.mark.slow

ARGUMENTS = "algo.policy_kwargs.features_extractor_kwargs"
SIGN, PLACE = 1.0, "this machine"
SIGNS = torch.ones(1)
EVERYWHERE = [0, 2]


@pytest.fixture
def workers(request):
    if request.param:
        request.getfixturevalue("shared_ray")
    return request.param


class Knobs:
    sign = 1.0


class PlainlySigned(BaseFeaturesExtractor):
    """Multiplies by signs that are kept in the ways that a recording allows."""

    def __init__(self, space):
        super().__init__(space, space.shape[0])
        self.sign, self.signs, self.listed, self.late = 1.0, torch.ones(1), [1.0], None

    def forward(self, x):
        x = x * self.sign * self.signs * self.listed[-1]
        return x if self.late is None else x * self.late


class Signed(PlainlySigned):
    """And in other ways, so it runs in torch."""

    def __init__(self, space):
        super().__init__(space)
        self.array, self.knobs = np.ones(1, np.float32), Knobs()

    def forward(self, x):
        return super().forward(x) * torch.as_tensor(self.array) * self.knobs.sign * SIGN * SIGNS


FLIPS = {
    "number": lambda network: setattr(network, "sign", -network.sign),
    "tensor": lambda network: network.signs.neg_(),
    "new_tensor": lambda network: setattr(network, "signs", -network.signs),
    "array": lambda network: np.negative(network.array, out=network.array),
    "object": lambda network: setattr(network.knobs, "sign", -network.knobs.sign),
    "list": lambda network: network.listed.append(-network.listed[-1]),
    "none": lambda network: setattr(network, "late", -torch.ones(1) if network.late is None else -network.late),
    "global": lambda _: globals().update(SIGN=-SIGN),
    "global_tensor": lambda _: SIGNS.neg_(),
    "hook": lambda network: network.register_forward_hook(lambda _, __, out: -out),
}


class Flip(Spy):
    """Changes the network before each rollout, and notes how far each action is from the learner's own."""

    def __init__(self, how):
        super().__init__()
        self.how, self.gaps = how, []

    def _on_rollout_start(self):
        FLIPS[self.how](self.model.actor.features_extractor)

    def _on_step(self):
        own = self.model.predict(self.model._last_obs, deterministic=True)[0]
        self.gaps.append(np.abs(own - self.locals["actions"]).max())
        return True


def flipping(how, *overrides, **where):
    quiet = ("algo=td3", "algo.learning_starts=0", "algo.gradient_steps=1", "algo.policy_kwargs.net_arch=[8]")
    env = ("env.id=toy_envs:Mimic", "env.kwargs.continuous=true", "steps=120", "eval.episodes=3")
    return train(
        *env, *quiet, f"{NETWORK}={__name__}.Signed", callback(f"{__name__}.Flip", how=how), *overrides, **where
    )


@pytest.fixture(autouse=True)
def fresh_globals():
    yield
    globals().update(SIGN=1.0)
    SIGNS.fill_(1)


@pytest.mark.parametrize("workers", EVERYWHERE, indirect=True)
def test_a_network_with_a_plain_tensor_learns_and_scores_alike_everywhere(workers):
    summary = train(GUESS, *LEARN, f"{NETWORK}=toys.RandomFeatures", workers=workers)
    assert summary["eval_mean_reward"] >= 19 and summary["acting"] == "traced"
    assert evaluated("run=run")["eval_rewards"] == summary["eval_rewards"] == evaluated("run=run")["eval_rewards"]


@pytest.mark.parametrize("algo", ["ppo", "sb3_contrib:TRPO"])
@pytest.mark.parametrize(
    ("kept", "seeded"), [("tensor", False), ("array", False), ("nested", False), ("closure", True)]
)
def test_what_the_constructor_drew_is_in_the_loaded_policy_and_the_resumed_one(algo, kept, seeded):
    network = (f"{NETWORK}=toys.RandomFeatures", f"{ARGUMENTS}={{kept:{kept},seeded:{seeded}}}")
    summary = train(GUESS, f"algo={algo}", "algo.n_steps=16", "steps=128", "eval.episodes=3", *network, spy())
    learner, loaded = Spy.last.model, load_policy("run")
    for seed, score in enumerate(summary["eval_rewards"], 1_000_000):
        assert play(Guess(), lambda seen: learner.predict(seen, deterministic=True)[0], seed) == score
        assert play(Guess(), loaded.act, seed) == score
    resumed("steps=256")
    points = torch.randn(5, 2)
    torch.testing.assert_close(*(model.policy.features_extractor(points) for model in (learner, Spy.last.model)))


def test_a_network_that_cannot_be_copied_is_refused_before_it_acts():
    with pytest.raises(GymwireError, match="does not compute what the learner's does"):
        network = (f"{NETWORK}=toys.RandomFeatures", f"{ARGUMENTS}={{kept:closure,seeded:false}}")
        train(GUESS, "algo=dqn", *network, spy())
    assert not Spy.last.steps


PLAIN_FLIPS = ["number", "tensor", "new_tensor", "list", "none"]


@pytest.mark.parametrize(
    ("network", "how"),
    [*(("PlainlySigned", how) for how in PLAIN_FLIPS), *(("Signed", how) for how in [*PLAIN_FLIPS, "array", "object"])],
)
def test_a_callbacks_change_reaches_acting_at_once_and_is_saved(network, how):
    summary = flipping(how, f"{NETWORK}={__name__}.{network}")
    assert len(Spy.last.gaps) == 15 and max(Spy.last.gaps) < 1e-5
    assert ("cannot be traced" in summary["acting"]) == (network == "Signed"), summary["acting"]
    assert evaluated("run=run")["eval_rewards"] == summary["eval_rewards"]


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize("network", ["PlainlySigned", "Signed"])
@pytest.mark.parametrize("how", ["number", "tensor"])
def test_a_callbacks_change_reaches_ray_workers(how, network):
    flipping(how, f"{NETWORK}={__name__}.{network}", workers=2)
    assert max(Spy.last.gaps) < 1e-5


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize("how", ["global", "global_tensor"])
def test_a_changed_global_stops_the_run_before_ray_workers_act_without_it(how):
    with pytest.raises(GymwireError, match=r"does not compute what the learner's does.*a global"):
        flipping(how, callback(f"{__name__}.FlipOnce", how=how), workers=2)
    assert len(Spy.last.gaps) == 10 and max(Spy.last.gaps) < 1e-5


def test_a_policy_that_depends_on_a_changed_global_loads_only_where_that_is_set():
    flipping("global")
    assert max(Spy.last.gaps) < 1e-5 and SIGN == -1 and load_policy("run")
    FLIPS["global"](None)
    with pytest.raises(GymwireError, match="does not compute what it did when it was saved"):
        load_policy("run")


def test_a_change_that_cannot_reach_the_workers_stops_the_run_before_they_act():
    with pytest.raises(GymwireError, match=r"does not compute what the learner's does.*a hook"):
        flipping("hook")
    assert not Spy.last.gaps


class FlipOnce(Flip):
    def _on_rollout_start(self):
        if self.model.num_timesteps == 80:
            super()._on_rollout_start()


class PatchesTorch(Flip):
    def _on_rollout_start(self):
        if self.model.num_timesteps == 80:
            torch.nn.Tanh.forward = lambda _, x: -x.tanh()


def test_the_regular_check_finds_a_change_that_nothing_else_shows(monkeypatch):
    monkeypatch.setattr(torch.nn.Tanh, "forward", torch.nn.Tanh.forward)
    flipping(
        "torch", callback(f"{__name__}.PatchesTorch", how="torch"), f"{NETWORK}={__name__}.PlainlySigned", "steps=800"
    )
    assert max(Spy.last.gaps[10 : 512 // 8]) > 1e-3 and max(Spy.last.gaps[512 // 8 :]) < 1e-5


class Renoise(Flip):
    def _on_rollout_start(self):
        if self.model.num_timesteps == 40 and self.how == "in_place":
            self.model.action_noise._sigma[:] = 0
        elif self.model.num_timesteps == 40:
            self.model.action_noise = NormalActionNoise(np.zeros(1), np.zeros(1)) if self.how == "new" else None


@pytest.mark.parametrize(
    ("how", "workers"), [("in_place", 0), ("new", 0), ("removed", 0), ("in_place", 1)], indirect=["workers"]
)
def test_a_callbacks_change_to_the_action_noise_reaches_acting(how, workers):
    noise = "algo.action_noise={_target_:stable_baselines3.common.noise.NormalActionNoise,sigma:0.5}"
    flipping(how, noise, callback(f"{__name__}.Renoise", how=how), workers=workers)
    assert min(Spy.last.gaps[:5]) > 0.01 and max(Spy.last.gaps[5:]) < 1e-5


class ActsInForward(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        return super().forward(-obs, deterministic)


class ActsInPredict(ActorCriticPolicy):
    def predict(self, *arguments, **keywords):
        actions, state = super().predict(*arguments, **keywords)
        return 1 - actions, state


@pytest.mark.parametrize("method", ["forward", "predict"])
def test_a_policy_that_acts_in_its_own_way_runs_in_lock_step_and_is_scored_as_sb3_would(method):
    name = f"ActsIn{method.title()}"
    summary = train(GUESS, *BRIEFLY, f"algo.policy={__name__}.{name}", spy())
    assert summary["acting"].startswith(f"lock-step ({name}.{method} gives other actions")
    for seed, score in enumerate(summary["eval_rewards"], 1_000_000):
        assert play(Guess(), lambda seen: Spy.last.model.predict(seen, deterministic=True)[0], seed) == score
        assert play(Guess(), load_policy("run").act, seed) == score


class Noisy(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, space.shape[0])
        self.rng = np.random.default_rng()

    def forward(self, x):
        return x + torch.randn_like(x) + random.random() + float(self.rng.normal())


def test_a_network_that_draws_as_it_acts_passes_its_checks():
    assert train(GUESS, *BRIEFLY, f"{NETWORK}={__name__}.Noisy")["eval_episodes"] == 4
    assert load_policy("run").act(np.zeros(2)) in (0, 1)


def test_a_saved_policy_whose_code_has_changed_is_refused(monkeypatch):
    train(GUESS, *BRIEFLY, "algo.learning_rate=0.05", f"{NETWORK}={__name__}.Signed")
    monkeypatch.setattr(Signed, "forward", lambda _, x: -x)
    for opening in (lambda: load_policy("run"), lambda: evaluated("run=run"), resumed):
        with pytest.raises(GymwireError, match="does not compute what it did when it was saved"):
            opening()


class Placed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 2)
        self.place, self.mode = PLACE, "calm"

    def forward(self, x):
        return x


class Renames(Spy):
    def _on_training_start(self):
        self.model.policy.features_extractor.mode = "wild"


def test_text_is_stored_only_where_it_has_changed_since_the_constructor(monkeypatch):
    train(GUESS, *BRIEFLY, f"{NETWORK}={__name__}.Placed", callback(f"{__name__}.Renames"))
    monkeypatch.setitem(globals(), "PLACE", "another machine")
    network = load_policy("run").model.policy.features_extractor
    assert (network.place, network.mode) == ("another machine", "wild")


class Late(Placed):
    def forward(self, x):
        if not hasattr(self, "layer"):
            self.layer = torch.nn.Linear(2, 2)
        return self.layer(x)


def test_a_network_that_makes_a_layer_as_it_runs_is_refused_before_training():
    with pytest.raises(GymwireError, match="Make it in the constructor"):
        train(GUESS, *BRIEFLY, f"{NETWORK}={__name__}.Late", spy())
    assert not Spy.last.steps


def test_checks_leave_no_trace_in_training():
    weights = []
    for every_s in (0, 60):
        network = f"{NETWORK}=toys.Unusual"
        train(
            "env.id=toy_envs:Dice",
            *BRIEFLY,
            "steps=1024",
            network,
            f"checkpoint.every_s={every_s}",
            output=str(every_s),
        )
        with zipfile.ZipFile(f"{every_s}/policy/model.zip") as archive:
            weights.append(archive.read("policy.pth"))
    assert weights[0] == weights[1]


LEAVES = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(max_size=3),
    st.lists(st.floats(-9, 9, width=32), max_size=3).map(np.float32),
    st.lists(st.integers(-9, 9), max_size=3).map(torch.tensor),
)  # fmt: skip
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=6,
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(VALUES, VALUES)
def test_any_nesting_of_data_replaces_any_other_through_json(new, old):
    source, target = torch.nn.Module(), torch.nn.Module()
    source.held, source.inner, target.held, target.inner = new, SimpleNamespace(held=new), old, SimpleNamespace()
    state = state_of(source).in_numpy()
    restore_state(target, ObjectState(json.loads(json.dumps(state.tree)), state.arrays))
    plain = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda tensor: ("tensor", tensor.numpy()), (target.held, new)
    )
    np.testing.assert_equal(*plain)
    assert type(target.held) is type(new) is type(target.inner.held)
