"""Replaying our seeds and actions, stock SB3 on DummyVecEnv fills the same buffers and shows callbacks the same."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from support import rows_of, train
from toy_envs import Dice, Gated
from toys import Spy, spy

from gymwire.envs import make
from gymwire.envs.examples.cartpole import CartPole
from gymwire.train import load_policy
from gymwire.workers.batches import by_key, each, take

pytestmark = pytest.mark.slow

REPLICAS = 3
SHARED_LSTM = {"lstm_hidden_size": 8, "shared_lstm": True, "enable_critic_lstm": False}


def assert_same(ours, theirs):
    each(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), ours, theirs)


def stock_model(ours, envs, seeds, **settings):
    env = DummyVecEnv([lambda env=env: Monitor(env) for env in envs])
    model = type(ours.model)(ours.model.policy_class, env, **settings)
    model.train = lambda *_, **__: None
    env._seeds = list(seeds)
    return model


def replay_on_policy(ours, envs, seeds, **settings):
    model, theirs = stock_model(ours, envs, seeds, **settings), Spy()
    actions, weights = iter(ours.steps), iter(ours.weights)

    stock_forward = model.policy.forward

    def forward(observations, *recurrent, **masks):
        chosen = torch.as_tensor(next(actions)["actions"])
        values, log_probs, _ = model.policy.evaluate_actions(observations, chosen.float(), *recurrent, **masks)
        return chosen, values, log_probs, *(stock_forward(observations, *recurrent)[3:] if recurrent else ())

    model.policy.forward = forward
    theirs._on_training_start = lambda: None
    theirs._on_rollout_start = lambda: model.policy.load_state_dict(next(weights))
    model.learn(ours.model.num_timesteps, theirs)
    for mine, stock in zip(ours.rollouts, theirs.rollouts, strict=True):
        assert mine.full
        arrays = {name for name, value in vars(stock).items() if isinstance(value, np.ndarray | dict)}
        assert arrays >= {"observations", "actions", "rewards", "episode_starts", "values", "log_probs", "returns"}
        assert ("action_masks" in arrays) == isinstance(model, MaskablePPO)
        assert ("cell_states_vf" in arrays) == isinstance(model, RecurrentPPO)
        for name in arrays:
            assert_same(getattr(mine, name), getattr(stock, name))
    assert_same_callbacks(ours, theirs)


def assert_same_callbacks(ours, theirs):
    endings = set()
    for mine, stock in zip(ours.steps, theirs.steps, strict=True):
        assert mine.keys() - {"clipped_actions"} <= stock.keys() <= mine.keys()
        for name in stock.keys() - {"infos"}:
            assert_same(mine[name], stock[name])
        for my_info, info in zip(mine["infos"], stock["infos"], strict=True):
            assert my_info.keys() == info.keys()
            assert (my_info.get("age"), my_info["TimeLimit.truncated"]) == (
                info.get("age"),
                info["TimeLimit.truncated"],
            )
            if "episode" in info:
                assert_same(my_info["terminal_observation"], info["terminal_observation"])
                assert_same(*((each["episode"]["r"], each["episode"]["l"]) for each in (my_info, info)))
                endings.add(info["TimeLimit.truncated"])
    assert endings == {True, False}, "both truncations and terminations must occur"
    logged = [
        (int(row["step"]), int(row["replica"]), float(row["reward"]), int(row["length"]))
        for row in rows_of("run/episodes.csv")
    ]
    monitored = [
        (step["counts"][1], replica, info["episode"]["r"], info["episode"]["l"])
        for step in theirs.steps
        for replica, info in enumerate(step["infos"])
        if "episode" in info
    ]
    assert_same(np.array(logged), np.array(monitored))


def train_on_dice(algo, observed, played, settings, *more, **how):
    dice = Gated if algo == "maskable_ppo" else Dice
    kwargs = f"env.kwargs={{observed:{observed},played:{played}}}"
    overrides = [f"algo.{key}={value}".replace("'", "") for key, value in settings.items()]
    train(
        f"env.id=toy_envs:{dice.__name__}",
        kwargs,
        f"algo={algo}",
        f"env.replicas={REPLICAS}",
        "steps=144",
        "eval.episodes=0",
        spy(),
        *overrides,
        *more,
        **how,
    )
    return Spy.last, [dice(observed, played) for _ in range(REPLICAS)]


@pytest.mark.parametrize(
    ("algo", "observed", "played", "settings"),
    [
        ("ppo", "vector", "discrete", {}),
        ("ppo", "index", "multi", {}),
        ("ppo", "parts", "binary", {}),
        ("ppo", "vector", "box", {"use_sde": True, "sde_sample_freq": 4}),
        ("ppo", "dict", "box", {}),
        ("a2c", "image", "discrete", {}),
        ("a2c", "vector", "box", {}),
        ("trpo", "vector", "box", {"batch_size": 48}),
        ("maskable_ppo", "vector", "discrete", {}),
        ("maskable_ppo", "parts", "multi", {}),
        ("maskable_ppo", "index", "binary", {}),
        ("recurrent_ppo", "vector", "discrete", {"policy_kwargs": {"lstm_hidden_size": 8, "n_lstm_layers": 2}}),
        ("recurrent_ppo", "tallies", "box", {"policy_kwargs": {"lstm_hidden_size": 8, "enable_critic_lstm": False}}),
        ("recurrent_ppo", "index", "multi", {"policy_kwargs": SHARED_LSTM}),
    ],
)
def test_rollout_buffer_matches_stock(algo, observed, played, settings):
    settings = {"n_steps": 16, **({"batch_size": 48, "n_epochs": 1} if "ppo" in algo else {}), **settings}
    ours, envs = train_on_dice(algo, observed, played, settings)
    replay_on_policy(ours, envs, ours.seeds, **settings)


@pytest.mark.usefixtures("shared_ray")
def test_rollout_buffer_from_ray_workers_over_websockets_matches_stock(simulator):
    url = simulator("cartpole", "--latency-ms", 1)
    wrappers = "env.wrappers=[{_target_:toy_envs.KeepsSeeds}]"
    overrides = (
        "env.launch=null",
        f"env.connection.url={url}",
        "env.max_episode_steps=18",
        "env.replicas=5",
        "steps=480",
    )
    train(*overrides, wrappers, "algo.batch_size=160", "eval.episodes=0", spy(), workers=2)
    envs = [make(CartPole, {"url": url}, max_episode_steps=18) for _ in range(5)]
    replay_on_policy(Spy.last, envs, Spy.last.seeds, n_steps=32, batch_size=160, gamma=0.98, gae_lambda=0.8)
    assert {row["worker"] for row in rows_of("run/episodes.csv") if int(row["replica"]) >= 3} == {"1"}


@pytest.mark.parametrize(
    ("algo", "observed", "played", "settings", "workers"),
    [
        ("dqn", "vector", "discrete", {"n_steps": 3, "target_update_interval": 9}, 0),
        ("dqn", "dict", "discrete", {"gradient_steps": 0}, 0),
        ("td3", "index", "box", {}, 0),
        ("ddpg", "parts", "box", {}, 0),
        ("qrdqn", "vector", "discrete", {"target_update_interval": 9}, 0),
        ("tqc", "parts", "box", {}, 0),
        ("crossq", "vector", "box", {"policy_kwargs": {"net_arch": [8]}}, 0),
        ("dqn", "vector", "discrete", {"replay_buffer_kwargs": {"handle_timeout_termination": False}}, 0),
        ("sac", "vector", "box", {"use_sde": True}, 2),
    ],
)
def test_replay_buffer_matches_stock(algo, observed, played, settings, workers, request):
    if workers:
        request.getfixturevalue("shared_ray")
    settings = {
        "buffer_size": 120,
        "learning_starts": 40,
        "batch_size": 8,
        "train_freq": 4,
        "gradient_steps": 1,
        **settings,
    }
    compare_replay_buffers(*train_on_dice(algo, observed, played, settings, workers=workers), settings)


def test_hers_buffer_matches_stock():
    settings = {"buffer_size": 120, "learning_starts": 40, "batch_size": 8, "train_freq": 4, "gradient_steps": 1}
    overrides = [f"algo.{key}={value}" for key, value in settings.items()]
    her = (
        "algo.replay_buffer_class=stable_baselines3.HerReplayBuffer",
        "algo.replay_buffer_kwargs.copy_info_dict=true",
    )
    train(f"env.id={__name__}:Goals", "algo=dqn", f"env.replicas={REPLICAS}", "steps=144", *overrides, *her, spy())
    settings |= {"replay_buffer_class": sb3.HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
    mine, stock = compare_replay_buffers(Spy.last, [Goals() for _ in range(REPLICAS)], settings)
    for name in ("ep_start", "ep_length"):
        assert_same(getattr(mine, name), getattr(stock, name))
    assert [info["age"] for info in mine.infos.flat] == [info["age"] for info in stock.infos.flat]


class Goals(Dice):
    def __init__(self):
        super().__init__()
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.Box(-1, 1, (2,)) for key in keys})

    def compute_reward(self, achieved, desired, infos):
        return -np.abs(achieved - desired).sum(-1)


def compare_replay_buffers(ours, envs, settings):
    model, theirs = stock_model(ours, envs, ours.seeds, **settings), Spy()
    steps = iter(ours.steps)
    model._sample_action = lambda *_: ((step := next(steps))["actions"], step["buffer_actions"])
    model.learn(144, theirs)

    mine, stock = ours.model.replay_buffer, model.replay_buffer
    assert (mine.pos, mine.full) == (stock.pos, True)
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        assert_same(getattr(mine, name), getattr(stock, name))
    assert_same_callbacks(ours, theirs)
    assert [entry[::2] for entry in ours.schedule] == [entry[::2] for entry in theirs.schedule]
    assert ours.model._episode_num == model._episode_num
    return mine, stock


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_callbacks_do_not_change_what_is_learned(algo):
    overrides = ("env.id=toy_envs:Dice", f"algo={algo}", "steps=256", "normalize=true", "eval.episodes=0")
    overrides += ("algo.n_steps=16",) if algo == "ppo" else ()
    train(*overrides, output="without")
    train(*overrides, spy(), output="with")
    weights = [load_policy(name).model.policy.parameters_to_vector() for name in ("without", "with")]
    np.testing.assert_array_equal(*weights)
    assert rows_of("without/episodes.csv") == rows_of("with/episodes.csv")


def test_images_in_the_envs_layout_teach_what_they_do_in_sb3s():
    overrides = ("env.id=toy_envs:Dice", "env.kwargs.observed=dict", "algo=a2c", "steps=80", "eval.episodes=0")
    train(*overrides, output="without")
    train(*overrides, spy(), output="with")
    assert Spy.last.rollouts[0].observations["camera"].flags.c_contiguous
    assert_same(*(load_policy(name).model.policy.parameters_to_vector() for name in ("without", "with")))
    assert_same(*(float(rows_of(f"{name}/progress.csv")[-1]["train/value_loss"]) for name in ("without", "with")))


@pytest.mark.usefixtures("shared_ray")
def test_normalisation_merges_all_workers_and_scales_rewards_as_stock_does():
    ours, envs = train_on_dice(
        "ppo", "vector", "discrete", {"n_steps": 16, "batch_size": 48, "gamma": 0.9}, "normalize=true", workers=2
    )
    stock = sb3.common.vec_env.VecNormalize(DummyVecEnv([lambda env=env: env for env in envs]), gamma=0.9)
    stock.venv._seeds = ours.seeds
    stock.reset()
    for at, step in enumerate(ours.steps):
        # The first rollout comes in parts, each as long as all that the statistics have seen.
        if at in (0, 1, 3, 7, 15, 16, 32):
            frozen = stock.obs_rms.copy()
        acted_on = ours.rollouts[at // 16].observations[at % 16]
        assert_same(acted_on, stock._normalize_obs(stock.get_original_obs(), frozen))
        assert_same(step["rewards"], stock.step(step["actions"])[1])
    saved = load_policy("run").model.get_vec_normalize_env()
    for name in ("obs_rms", "ret_rms"):
        assert_same(vars(getattr(saved, name)), vars(getattr(stock, name)))


@pytest.mark.parametrize("observed", ["counts", "tallies"])
def test_normalised_integers_keep_their_fractions(observed):
    ours, _ = train_on_dice("ppo", observed, "discrete", {"n_steps": 16, "batch_size": 48}, "normalize=true")
    stored, seen = take(ours.rollouts[-1].observations, -1), ours.steps[-2]["new_obs"]
    assert_same(each(np.ravel, stored), each(np.ravel, seen))
    assert all(part.min() < 0 and (part % 1).any() for key, part in by_key(stored).items() if key != "gear")


def test_a_callback_stops_training_at_its_step():
    assert train("env.id=toy_envs:Dice", "algo.n_steps=16", "steps=1000", spy(stop_at=200))["steps"] == 200


def test_stock_callbacks_keep_their_meaning(tmp_path):
    stock = "_target_:stable_baselines3.common.callbacks"
    saves = f"{{{stock}.CheckpointCallback,save_freq:10,save_path:saved}}"
    stops = f"{{{stock}.StopTrainingOnMaxEpisodes,max_episodes:6}}"
    summary = train("env.id=toy_envs:Mimic", "env.replicas=4", "algo.n_steps=16", f"callbacks=[{saves},{stops}]")
    assert summary["steps"] == 6 * 5 * 4
    assert {file.name for file in tmp_path.glob("saved/*")} == {
        f"rl_model_{steps}_steps.zip" for steps in (40, 80, 120)
    }


@pytest.mark.parametrize(("algo", "logged_at"), [("a2c", [200, 400, 420]), ("ppo", [140, 280, 420])])
def test_rows_are_logged_as_often_as_the_algorithms_own_learn_does(algo, logged_at):
    sizes = ["algo.n_steps=2"] if algo == "a2c" else ["algo.n_steps=140", "algo.batch_size=140"]
    train("env.id=toy_envs:Dice", f"algo={algo}", *sizes, "env.replicas=1", "steps=420", "eval.episodes=0")
    assert [int(row["time/total_timesteps"]) for row in rows_of("run/progress.csv")] == logged_at
