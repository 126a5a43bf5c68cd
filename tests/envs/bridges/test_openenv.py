"""A real server on the openenv package."""

import pytest
from support import ROOT, evaluated, free_port, is_listening, running, train, wait_until

from gymwire.envs import GymwireError, make
from gymwire.envs.bridges.openenv import OpenEnv
from gymwire.train import load_policy

pytestmark = pytest.mark.slow

AMENDMENTS = [
    f"env.kwargs.{each}"
    for each in (
        "observation.cups.maxItems=3",
        "observation.debug=ignore",
        "observation.hint=ignore",
        "action.cup.minimum=0",
        "action.cup.maximum=2",
        "action.action_type.const=guess",
    )
]


@pytest.fixture(scope="module")
def url():
    port = free_port()
    with running("python", ROOT / "tests/openenv_server.py", port, stderr=None):
        wait_until(lambda: is_listening(port))
        yield f"http://127.0.0.1:{port}"


def test_each_missing_bound_is_named_with_its_override(url):
    with pytest.raises(GymwireError) as caught:
        train("env=openenv", f"env.connection.url={url}")
    for override in (
        "observation.cups.maxItems=",
        "observation.debug=ignore",
        "action.cup.minimum=",
        "action_type.enum=",
    ):
        assert override in str(caught.value)


def test_the_game_is_learned_and_the_policy_needs_no_server(url):
    settings = "algo.n_steps=64", "algo.learning_rate=3e-3", "algo.gamma=0.1", "steps=1024", "env.kwargs.reset.prize=2"
    summary = train("env=openenv", f"env.connection.url={url}", *AMENDMENTS, "env.replicas=2", *settings)
    # Chance wins a third of that.
    assert summary["eval_mean_reward"] == evaluated("run=run")["eval_mean_reward"] == 10
    assert load_policy("run").act({"cups": [0, 0, 1]}).cup == 2


def test_more_replicas_than_the_server_takes_are_refused_with_the_reason(url):
    with pytest.raises(GymwireError, match=r"Raise its max_concurrent_envs, or lower env\.replicas"):
        train("env=openenv", f"env.connection.url={url}", *AMENDMENTS, "env.replicas=3")


def test_a_script_gets_a_gymnasium_env_from_the_sockets_address_too(url):
    observation = {"cups": {"maxItems": 3}, "debug": "ignore"}
    action = {"cup": {"enum": [0, 1, 2]}, "action_type": "ignore"}
    with make(OpenEnv, {"url": f"{url.replace('http', 'ws')}/ws"}, observation=observation, action=action) as env:
        env.reset(seed=0)
        assert env.step(env.observe.cups.index(1))[1] == 1
