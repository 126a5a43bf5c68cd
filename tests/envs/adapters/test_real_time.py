"""The rules of a world that does not wait, and the safe last action."""

import contextlib
import json
import time

import pytest
from peers import Add, OverTcp, count, echo, tcp_server
from support import wait_until

from gymwire.envs import ConnectionFault, GymwireError, MultiAgentEnv, ProtocolError, make
from gymwire.envs.adapters import real_time
from gymwire.envs.errors import EpisodeRestarted

pytestmark = pytest.mark.slow

FIRST = count(0, first=True)
PAST_THE_RACE = [[count(1)]] * real_time.RACE_STEPS


@pytest.fixture
def scripted():
    """An env whose other side answers each request with the next burst of frames. `env.requests` lists them."""
    with contextlib.ExitStack() as stack:

        def start(*bursts, env_class=OverTcp, period_s=0.05, timeout_s=5):
            def talk(requests, send):
                for request in requests:
                    seen.append(json.loads(request))
                    if len(seen) <= len(bursts) and bursts[len(seen) - 1]:
                        send("\n".join(map(json.dumps, bursts[len(seen) - 1])))

            seen = []
            port = stack.enter_context(tcp_server(talk))
            env = stack.enter_context(make(env_class, {"port": port}, period_s=period_s, timeout_s=timeout_s))
            env.requests = seen
            return env

        yield start


def test_a_step_takes_the_newest_frame_and_the_rewards_of_all(scripted):
    env = scripted([count(8), count(9, terminated=True), FIRST], [count(n, reward=n) for n in (1, 2, 3)])
    assert env.reset()[0] == 0
    assert env.step(1)[:4] == (3, 6, False, False)


def test_the_envs_own_reward_is_asked_about_every_frame(scripted):
    class Paying(OverTcp):
        def reward(self, observe, action):
            return observe.n * action.amount

    env = scripted([FIRST], [count(1), count(2)], env_class=Paying)
    env.reset()
    assert env.step(2)[1] == 6


def test_an_ending_ends_the_episode_at_its_frame(scripted):
    env = scripted([FIRST], [count(1, reward=1), count(2, reward=1, terminated=True), count(3, reward=50)], [FIRST])
    env.reset()
    assert env.step(1)[:4] == (2, 2, True, False)
    assert env.reset()[0] == 0


def test_a_first_frame_truncates_the_old_episode_and_starts_the_next_without_a_reset(scripted):
    burst = [count(2, reward=1), count(7, first=True), count(8, reward=4)]
    env = scripted([FIRST], *PAST_THE_RACE, burst, [count(9, reward=1)], period_s=0.2)
    env.reset()
    assert [env.step(1)[:4] for _ in range(3)][-1] == (2, 1, False, True)
    assert (env.reset()[0], env.step(1)[:2]) == (7, (9, 5))
    assert [request["action_type"] for request in env.requests].count("env.reset") == 1


@pytest.mark.parametrize("before", [[], PAST_THE_RACE])
def test_a_step_that_only_a_new_episode_answers_has_no_result(scripted, before):
    env = scripted([FIRST], *before, [count(7, first=True)], [count(7, first=True)])
    env.reset()
    for _ in before:
        env.step(1)
    with pytest.raises(EpisodeRestarted) as caught:
        env.step(1)
    assert (caught.value.is_whole, env.reset()[0]) == (bool(before), 7)


def test_a_world_whose_every_frame_is_a_first_is_refused(scripted):
    env = scripted(*[[FIRST]] * 300)
    with pytest.raises(ProtocolError, match="100 episodes in a row have had no step"):
        for _ in range(100):
            env.reset()
            with contextlib.suppress(EpisodeRestarted):
                env.step(0)


def test_an_outside_without_episodes_needs_no_first_frame(monkeypatch):
    def talk(_, send):
        for n in range(10_000):
            send(json.dumps(count(n, reward=1)))
            time.sleep(0.002)

    monkeypatch.setattr(real_time, "GRACE_S", 0.1)
    with tcp_server(talk) as port, make(OverTcp, {"port": port}, period_s=0.02) as env:
        for _ in range(2):
            first = env.reset()[0]
            steps = [env.step(0) for _ in range(3)]
            assert sum(step[1] for step in steps) == steps[-1][0] - first > 0


def test_periods_without_an_action_and_the_age_of_a_frame_are_reported(scripted):
    env, beats = scripted([FIRST], [count(1)], [count(2)]), []
    env.on_beat = beats.append
    env.reset()
    env.step(0)
    time.sleep(0.16)
    env.step(0)
    assert beats[1].missed == 0 and beats[2].missed >= 3 and beats[2].frame_age_s >= 0.16


def test_a_world_that_falls_silent_is_a_fault(scripted):
    env = scripted([FIRST], timeout_s=0.3)
    env.reset()
    with pytest.raises(ConnectionFault, match="no reply within"):
        env.step(0)


def test_the_periods_of_an_outage_count_as_missed(scripted):
    env, beats = scripted([FIRST], [], [FIRST], timeout_s=0.3), []
    env.on_beat = beats.append
    env.reset()
    with pytest.raises(ConnectionFault):
        env.step(0)
    env.reset()
    assert beats[-1].missed >= 6


class Careful(OverTcp):
    def safe_action(self):
        return Add(amount=0)


@pytest.mark.parametrize("period_s", [None, 0.02])
@pytest.mark.parametrize("reply", [[count(1)], [], [{"observe_type": "other"}], [count(1), count(1)]])
def test_the_safe_action_is_the_last_however_the_use_ends(scripted, period_s, reply):
    env = scripted([FIRST], reply, [count(0)], env_class=Careful, period_s=period_s, timeout_s=0.3)
    env.reset()
    with contextlib.suppress(ConnectionFault, ProtocolError):
        env.step(1)
    env.close()
    wait_until(lambda: len(env.requests) == 3, 5)
    assert [request["amount"] for request in env.requests[1:]] == [1, 0]


def test_a_bug_in_the_safe_action_does_not_keep_the_connection_open():
    class Buggy(OverTcp):
        def safe_action(self):
            raise ValueError

    with tcp_server(echo) as port:
        env = make(Buggy, {"port": port})
        env.reset()
        env.close()
    assert env.env.connection.has_failed()


def test_what_cannot_run_in_real_time_is_refused():
    class Translating(OverTcp):
        async def step(self, action): ...

    for env_class, message in (
        (Translating, r"Translating\.step would never be called"),
        (type("Many", (MultiAgentEnv, OverTcp), {}), "Many is a MultiAgentEnv"),
        ("CartPole-v1", "subclass of Gymwire's Env"),
    ):
        with pytest.raises(GymwireError, match=message):
            make(env_class, period_s=1)
