import pytest
from support import train

from gymwire.envs.examples.helpdesk import Ticket
from gymwire.train import load_policy

pytestmark = pytest.mark.slow


def test_the_crane_learns_to_reach_its_crate():
    # Standing still scores about -21.
    assert train("experiment=ppo_crane")["eval_mean_reward"] > -7


def test_the_helpdesk_learns_to_route_english_and_chinese():
    assert train("experiment=ppo_helpdesk")["eval_mean_reward"] > 9
    policy = load_policy("run")
    texts = ["Sorry, I forgot my password again", "我的快递还没有到", "这张发票金额不对吧"]
    assert [policy.act(Ticket(text=text)).desk for text in texts] == ["account", "shipping", "billing"]


def test_notes_are_learnt_by_ear():
    assert train("experiment=ppo_notes")["eval_mean_reward"] > 9


@pytest.mark.parametrize(("env", "algo"), [("crane", "sac"), ("helpdesk", "dqn"), ("notes", "dqn")])
def test_an_example_trains_with_another_algorithm(env, algo):
    small = "env.replicas=1", "steps=120", "eval.episodes=1", "algo.buffer_size=200"
    summary = train(f"env={env}", f"algo={algo}", *small)
    assert (summary["steps"], summary["eval_episodes"], summary["faults"]) == (120, 1, {})
