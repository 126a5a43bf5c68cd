"""The Env, its frames and its Gymnasium form."""

import asyncio
import re
import subprocess
import sys
from typing import ClassVar

import gymnasium
import pytest
from peers import Add, Count, InProcess, OverWebSocket, count, websocket_server
from pydantic import ConfigDict
from support import SHARED

from gymwire.envs import Action, GymwireError, Observe, ObserveManager, ProtocolError, make
from gymwire.envs.examples.cartpole import CartPole


def first_step(frame, env_class=InProcess):
    with make(env_class, {"frames": [count(), frame]}) as env:
        env.reset()
        observation, *outcome = env.step(1)
        return observation.tolist(), *outcome


def test_reset_and_step_send_the_documented_frames():
    with make(InProcess, {"frames": [count()]}) as env:
        env.reset(seed=5)
        env.step(2)
        env.step(Add(amount=1))
        env.reset()
        assert env.unwrapped.env.connection.sent == [
            {"action_type": "env.reset", "seed": 5},
            {"action_type": "add", "amount": 2},
            {"action_type": "add", "amount": 1},
            {"action_type": "env.reset", "seed": None},
        ]


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (count(3, unknown=1), ([3], 0, False, False, {})),
        (count(3, reward=2, terminated=True, info={"a": 1}), ([3], 2, True, False, {"a": 1})),
        (count(3, truncated=True), ([3], 0, False, True, {})),
    ],
)
@pytest.mark.parametrize("extra", ["ignore", "forbid"])
def test_a_frame_carries_its_outcome_beside_the_message(frame, expected, extra):
    class Configured(Count):
        model_config = ConfigDict(extra=extra)

    class Mine(InProcess):
        REGISTER_OBSERVES = [Configured]

    if extra == "forbid" and "unknown" in frame:
        with pytest.raises(ProtocolError, match="unknown"):
            first_step(frame, Mine)
    else:
        assert first_step(frame, Mine) == expected


def test_an_envs_own_hooks_win_over_the_frame():
    class Hooked(InProcess):
        def reward(self, observe, action):
            return observe.n * 10 + action.amount

        def terminated(self, observe):
            return observe.n > 5

        def truncated(self, observe):
            return observe.n == 3

    assert first_step(count(3, reward=-1, terminated=True, done=True), Hooked) == ([3], 31, False, True, {})


def test_a_done_method_that_nothing_would_call_is_refused():
    class Hopeful(InProcess):
        def done(self, observe):
            return True

    with pytest.raises(GymwireError, match=r"Hopeful\.done would never be called"):
        first_step(count(), Hopeful)

    class Careful(Hopeful):
        def reward(self, observe, action):
            return sum(self.done(each) for each in [observe])

    assert first_step(count(), Careful)[1] == 1


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (count(done=True), '"terminated".*"truncated"'),
        (count("many"), r"Count\.n.*many"),
        (count(float("nan")), r"Count\.n is nan"),
        (count(reward=float("inf")), "reward must be a finite number"),
        (count(reward="1"), "reward must be a finite number"),
        (count(terminated="false"), "must be true or false"),
        (count(info=[1]), "must be an object"),
        ({"observe_type": "cuont"}, "Did you mean count"),
        ({"n": 1}, "observe_type"),
        ([1], "observe_type"),
    ],
)
def test_a_frame_that_breaks_the_contract_is_explained(frame, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        first_step(frame)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"REGISTER_ACTIONS": []}, "at least one Action"),
        ({"REGISTER_ACTIONS": [Count]}, "not a subclass of Action"),
        ({"REGISTER_ACTIONS": [Action]}, "has no tag"),
        ({"REGISTER_ACTIONS": [Add, type("Twin", (Add,), {"__module__": __name__})]}, "share the tag"),
        ({"reward": asyncio.sleep}, "not an async one"),
    ],
)
def test_a_wrongly_declared_env_is_explained(body, complaint):
    with pytest.raises(GymwireError, match=complaint):
        make(type("Mine", (InProcess,), body))


def test_redefining_a_message_does_not_disturb_an_env_that_lists_the_old_one():
    for _ in range(2):

        @ObserveManager.register
        class Again(Observe):
            observe_type: ClassVar[str] = "count"
            other: bool

    assert ObserveManager.get("count") is Again
    assert first_step(count(3))[0] == [3]


def test_a_subclass_adds_a_message_type_and_free_text_works_by_hand():
    class Say(Action):
        action_type: ClassVar[str] = "say"
        text: str

    class Talking(InProcess):
        REGISTER_ACTIONS = [*InProcess.REGISTER_ACTIONS, Say]

    with make(Talking, {"frames": [count()]}) as env:
        env.reset()
        env.step(Say(text="你好"))
        env.action_space.seed(0)
        for _ in range(20):
            env.step(env.action_space.sample())
        sent = env.unwrapped.env.connection.sent
    assert sent[1] == {"action_type": "say", "text": "你好"}
    assert {frame["action_type"] for frame in sent[2:]} == {"add", "say"}


def test_a_step_before_any_reset_is_refused():
    with pytest.raises(gymnasium.error.ResetNeeded):
        make(InProcess).step(0)


@pytest.mark.slow
@pytest.mark.filterwarnings("error", "ignore:.*Box observation space m", "ignore:.*not having a spec")
def test_the_adapter_passes_both_check_envs_and_matches_the_env_behind_it(simulator):
    from gymnasium.utils.env_checker import check_env
    from stable_baselines3.common.env_checker import check_env as sb3_check_env

    with make(CartPole, {"url": simulator("cartpole")}) as env, gymnasium.make("CartPole-v1") as reference:
        check_env(env)
        sb3_check_env(env)
        assert env.reset(seed=3)[0].tolist() == reference.reset(seed=3)[0].tolist()
        assert env.step(1)[0].tolist() == reference.step(1)[0].tolist()


def test_an_env_works_inside_a_running_event_loop_with_and_without_the_adapter():
    async def notebook_cell(connection):
        with make(OverWebSocket, connection) as env:
            env.reset()
            reward = env.step(1)[1]
        async with OverWebSocket(connection) as typed:
            await typed.reset()
            return reward, typed.parse(await typed.step(Add(amount=2)))

    with websocket_server() as port:
        assert asyncio.run(notebook_cell({"url": f"ws://127.0.0.1:{port}"})) == (1, Count(n=2))


def test_the_envs_package_imports_no_ray_torch_or_hydra():
    code = "import sys, sdk.base.env; print({'ray', 'torch', 'hydra'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.skipif(not (SHARED / "seeds").is_dir(), reason="needs shared/seeds")
def test_the_custom_env_tutorial_runs_unchanged(capsys):
    text = next(SHARED.glob("seeds/001_*.txt")).read_text("utf-8")
    blocks = re.findall(r"^(from sdk.*?)^关键点", text, re.MULTILINE | re.DOTALL)
    names = {"__name__": __name__}
    exec("\n".join(blocks), names)
    with make(names["CustomEnv"]) as env:
        assert env.reset(seed=1)[0] in env.observation_space
        assert env.step(names["CustomAction"](command="前进"))[0] in env.observation_space
        assert env.step(env.action_space.sample())[1:4] == (0, False, False)
        assert names["CustomObserve"].description() in env.unwrapped.schema.describe()
    assert re.search(r"已建立连接.*'command': '前进'.*已关闭连接", capsys.readouterr().out, re.DOTALL)
