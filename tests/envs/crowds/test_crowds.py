"""Each kind of world with many agents gives every agent its own true episodes."""

import random
from collections import defaultdict

import envpool
import gymnasium
import numpy as np
import pettingzoo
import pytest
from crowded import CannedCrowd, PlainLedger, Race, vector
from gymnasium.wrappers import FrameStackObservation, MaxAndSkipObservation, TransformReward
from peers import Add, count

from gymwire.envs import ConnectionFault, GymwireError, ProtocolError, make
from gymwire.envs.crowds.crowd import asked


def canned(*replies, env_class=CannedCrowd, **settings):
    return make(env_class, {"frames": [{"agents": reply} for reply in replies]}, **settings)


def told(entries):
    return [(entry.agent, entry.observation.item(), *entry[2:5]) for entry in entries]


def histories(crowd, turns, choose, seed=0):
    """By agent, all its entries, until the world needs a reset."""
    entries, by_agent, is_over = crowd.reset(seed=seed)[0], defaultdict(list), False
    for turn in range(turns + 1):
        for entry in entries:
            by_agent[entry.agent].append(entry)
        if is_over or turn == turns:
            break
        entries, _, *endings, _ = crowd.step({entry.agent: choose(entry) for entry in asked(entries)})
        is_over = any(endings)
    return by_agent


def test_agents_wait_restart_and_leave_as_the_wire_form_says():
    env = canned(
        [count(0, agent="a"), count(4, agent=7)],
        [count(9, agent="a", reward=1, terminated=True), count(0, agent="a", reward=5)],
        [count(1, agent="a", truncated=True), count(3, agent="late", terminated=True)],
        [],
        [count(5, agent=7, reward=2, terminated=True)],
    )
    assert told(env.reset()[0]) == [("a", 0, 0, False, False), (7, 4, 0, False, False)]
    assert told(env.step({"a": 1, 7: 0})[0]) == [("a", 9, 1, True, False), ("a", 0, 0, False, False)]
    assert env.step({"a": Add(amount=2)})[2] is False
    entries, _, is_over, *_ = env.step({})
    assert (told(entries), is_over) == ([(7, 5, 2, True, False)], True)
    assert [[(each["agent"], each["amount"]) for each in sent["agents"]] for sent in env.env.connection.sent[1:]] == [
        [("a", 1), (7, 0)],
        [("a", 2)],
        [],
        [],
    ]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (count(), 'a list of "agents"'),
        ({"agents": [count()]}, 'Each entry needs an "agent"'),
        ({"agents": [count(agent=True)]}, 'Each entry needs an "agent"'),
        ({"agents": [count(agent="a"), count(agent="a")]}, "lists the agent 'a' again"),
        ({"agents": [count(agent="a", terminated=True)]}, "over as soon as the world has been reset"),
    ],
)
def test_a_reply_that_breaks_the_form_is_named(reply, message):
    with pytest.raises(ProtocolError, match=message):
        make(CannedCrowd, {"frames": [reply]}).reset()


@pytest.mark.parametrize("replies", [[[]], [[count(agent="a")], []]])
def test_a_world_that_lists_nobody_for_too_long_is_a_fault(replies):
    env = canned(*replies, timeout_s=0.2)
    with pytest.raises(ConnectionFault, match="no reply within"):
        env.step({entry.agent: 0 for entry in env.reset()[0]})


def test_the_safe_action_goes_to_each_agent_that_is_due():
    careful = type("Careful", (CannedCrowd,), {"safe_action": lambda _: Add(amount=0)})
    with canned([count(agent="a"), count(agent="b")], [count(agent="b")], env_class=careful) as env:
        env.reset()
        env.step({"a": 1, "b": 1})
    assert env.env.connection.sent[-1]["agents"] == [{"agent": "b", "action_type": "add", "amount": 0}]


def alone(env, seed, entries, choose):
    """What one plain env shows for the same choices."""
    observation, info = env.reset(seed=seed)
    expected = [(observation, 0, False, False, info)]
    while len(expected) < entries:
        if any(expected[-1][2:4]):
            observation, info = env.reset()
            expected.append((observation, 0, False, False, info))
        else:
            expected.append(env.step(choose(expected[-1][0])))
    return expected


def by_step(observation):
    return int(np.ravel(observation)[-2]) % 4


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_gives_what_its_envs_give_alone_in_each_mode(mode):
    for agent, entries in histories(make(vector, mode=mode), 50, lambda entry: by_step(entry.observation), 5).items():
        seen = [(*entry[1:5], dict(entry.info)) for entry in entries]
        np.testing.assert_equal(seen, alone(PlainLedger(), 5 + agent, len(entries), by_step))


def test_each_agents_wrappers_give_what_they_give_around_one_env():
    wrappers = [
        lambda env: MaxAndSkipObservation(env, 3),
        lambda env: FrameStackObservation(env, 2),
        lambda env: TransformReward(env, lambda reward: -reward),
    ]
    crowd = make(vector, wrappers=wrappers)
    for agent, entries in histories(crowd, 70, lambda entry: by_step(entry.observation), 5).items():
        expected = alone(make(PlainLedger, wrappers=wrappers), 5 + agent, len(entries), by_step)
        np.testing.assert_equal([entry[1:6] for entry in entries], expected)
        assert entries[7].totals[:2] == (pytest.approx(-sum(entry.reward for entry in entries[:8])), 20)


def test_a_time_limit_scores_each_agent_once_and_then_resets_the_world():
    replies = [[count(turn, agent="ab"[turn % 2], reward=1)] for turn in range(9)]
    by_agent = histories(canned(*replies, max_episode_steps=2), 99, lambda _: 0)
    for entries in by_agent.values():
        assert [entry.totals for entry in entries if entry.truncated] == [(2, 2, True, True)]
    assert by_agent["b"][-1].observation == 5


def test_a_wrapper_that_resets_an_agent_whose_episode_is_over_is_named():
    class Restarting(gymnasium.Wrapper):
        def step(self, action):
            result = self.env.step(action)
            return (self.env.reset()[0], *result[1:]) if result[2] else result

    with pytest.raises(GymwireError, match="A wrapper has reset or stepped an agent after the end"):
        histories(make(Race, wrappers=[Restarting]), 5, lambda _: 0)


def test_the_agents_of_a_parallel_env_leave_one_by_one():
    by_agent = histories(make(Race), 99, lambda _: 0)
    assert [sum(entry.reward for entry in entries) for entries in by_agent.values()] == [1, 2, 3]
    assert all(entries[-1].terminated for entries in by_agent.values())


@pytest.mark.parametrize("name", ["classic/tictactoe-v3", "classic/connect_four-v3", "classic/rps-v2"])
@pytest.mark.parametrize("seed", range(3))
def test_a_turn_based_game_pays_each_player_what_pettingzoos_own_loop_does(name, seed):
    def chooser():
        rng = random.Random(seed)
        return lambda mask: rng.choice(np.flatnonzero(mask))

    game, choose, expected = pettingzoo.make("aec", name), chooser(), defaultdict(list)
    game.reset(seed=seed)
    for agent in game.agent_iter():
        observation, reward, *endings, _ = game.last()
        expected[agent].append((observation, reward, *endings))
        game.step(None if any(endings) else choose(observation["action_mask"] if "rps" not in name else [1] * 3))

    crowd, choose = make(lambda: pettingzoo.make("aec", name)), chooser()
    by_agent = histories(crowd, 999, lambda entry: choose(entry.info.get("action_mask", [1] * 3)), seed)
    np.testing.assert_equal({agent: [entry[1:5] for entry in each] for agent, each in by_agent.items()}, dict(expected))


def test_agents_whose_spaces_differ_are_refused_by_name():
    with pytest.raises(
        GymwireError, match=r"same action space.*agent 0 has Discrete\(2\), and agent 2 has Discrete\(3\)"
    ):
        make(Race, odd_one=2)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_an_env_pool_follows_the_seed_and_its_restarts_are_no_steps():
    crowd = make(envpool.make_gymnasium, kwargs={"task_id": "CartPole-v1", "num_envs": 2})
    first, again, other = (histories(crowd, 40, lambda _: 0, seed) for seed in (1, 1, 9))
    np.testing.assert_equal(*([entry[1:5] for entry in each[0]] for each in (first, again)))
    assert (first[0][0].observation != other[0][0].observation).all()
    for before, entry in zip(first[0], first[0][1:], strict=False):
        assert (entry.reward, entry.info["elapsed_step"] == 0) == (not before.terminated, before.terminated)
    with pytest.raises(GymwireError, match="Leave batch_size out"):
        make(envpool.make_gymnasium, kwargs={"task_id": "CartPole-v1", "num_envs": 2, "batch_size": 1})
