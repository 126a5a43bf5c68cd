"""A bug in an env, or a policy that diverges, stops the run and loses nothing."""

import numpy as np
import pytest
from support import summary_of, train
from toy_envs import Dice
from toys import Quirky, Spy

from gymwire.envs import GymwireError
from gymwire.train import load_policy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("raise", r"(?s)Replica 0 failed with KeyError.*toy_envs\.py.*in step"),
        ("poison", r"Replica 0: observation\[1\] is nan"),
        ("drop", "ConnectionResetError"),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_bug_stops_the_run_with_a_checkpoint(how, expected, workers, request, tmp_path):
    if workers:
        request.getfixturevalue("shared_ray")
    with pytest.raises(GymwireError, match=expected):
        train("env.id=toy_envs:Breaks", f"env.kwargs={{how:{how},at:50}}", "algo.n_steps=8", workers=workers)
    # The test for a shared world took each env's first 20 steps.
    assert (tmp_path / "run/checkpoints/000000000192.zip").exists()
    assert summary_of("run")["finished"] is False


def test_a_run_that_diverges_stops_and_saves_no_broken_weights():
    with pytest.raises(GymwireError, match="diverged"):
        train("env.id=toy_envs:Dice", "env.kwargs.played=box", "algo.n_steps=8", "algo.learning_rate=1e30")
    assert np.isfinite(load_policy("run").model.policy.parameters_to_vector()).all()


class Fails(Quirky):
    is_broken = False

    def forward(self, x):
        Fails.is_broken = Fails.is_broken or len(x) == 24
        if Fails.is_broken:
            raise KeyError("a bug in a network")
        return x


def test_a_bug_in_the_network_is_the_error_and_its_weights_are_saved(monkeypatch):
    network = "algo.policy_kwargs.features_extractor_class=test_bugs.Fails"
    with pytest.raises(KeyError, match="a bug in a network") as caught:
        train("env.id=toy_envs:Dice", "algo.n_steps=6", "algo.batch_size=24", "traced=false", network)
    monkeypatch.setattr(Fails, "is_broken", False)
    assert caught.value.__context__ is None and load_policy("run", 48)


class StartsOutside(Dice):
    def reset(self, **keywords):
        super().reset(**keywords)
        return 99, {}


def test_a_first_observation_that_no_policy_can_take_is_named():
    with pytest.raises(GymwireError, match="Replica 0: observation is 99"):
        train("env.id=test_bugs:StartsOutside", "env.kwargs.observed=index")


def test_frames_without_a_reward_stop_the_run(simulator, tmp_path):
    (tmp_path / "unpaid.py").write_text(
        "from gymwire.envs.examples.ledger import Ledger\n"
        "class Unpaid(Ledger):\n"
        "    async def exchange(self, request):\n"
        "        return {k: v for k, v in (await super().exchange(request)).items() if k != 'reward'}\n"
    )
    with pytest.raises(GymwireError, match='None of the first 1,000 frames had a "reward"'):
        train("env.id=unpaid:Unpaid", f"env.connection.url={simulator('ledger')}", "algo.n_steps=128", "steps=1024")


class Poisoner(Spy):
    def _on_rollout_start(self):
        self.logger.record("network/packet_loss", np.nan)
        if self.model.num_timesteps == 128:
            self.model.policy.action_net.bias.data[0] = np.nan


def test_broken_weights_never_reach_an_env():
    with pytest.raises(GymwireError, match="diverged"):
        train(
            "env.id=toy_envs:Dice",
            "env.kwargs.played=box",
            "algo.n_steps=8",
            "callbacks=[{_target_:test_bugs.Poisoner}]",
        )
    assert Spy.last.model.num_timesteps == 128


def test_a_bug_in_the_final_evaluation_leaves_a_summary_and_a_checkpoint():
    with pytest.raises(GymwireError, match=r"observation\[1\] is nan"):
        train("env.id=toy_envs:Breaks", "env.kwargs={how:poison,at:10}", "env.replicas=1", "algo.n_steps=8", "steps=8")
    assert summary_of("run")["steps"] == 8 and load_policy("run", 8)
