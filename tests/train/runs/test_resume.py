"""A stopped run continues from its checkpoint as if it had not stopped."""

import contextlib
import copy
import random
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from support import ROOT, rows_of, summary_of, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Spy, spy

from gymwire.envs import GymwireError
from gymwire.train import load_policy
from gymwire.train.cli import evaluate
from gymwire.train.cli.train import main
from gymwire.workers.batches import each

pytestmark = pytest.mark.slow

DQN = (
    "env.id=toy_envs:Mimic",
    "algo=dqn",
    "steps=1600",
    "algo.learning_rate=lin_1e-2",
    "algo.exploration_fraction=0.8",
    "algo.gradient_steps=2",
)
PPO = ("env.id=toy_envs:Dice", "algo.n_steps=8", "algo.n_epochs=1", "steps=256", "eval.episodes=2")


class Snapshot(Spy):
    """All of the learner's state, at the start of the newest rollout and of the first."""

    def _on_rollout_start(self):
        model, normalizer = self.model, self.model.get_vec_normalize_env()
        buffer = getattr(model, "replay_buffer", None)
        names = ("observations", "next_observations", "actions", "rewards")
        statistics = [normalizer.ret_rms, *normalizer.obs_rms.values()]
        self.newest = {
            "torch": (model.get_parameters(), getattr(model, "log_ent_coef", None), torch.get_rng_state()),
            "replay": buffer and [buffer.pos, buffer.full, *(each(np.array, getattr(buffer, name)) for name in names)],
            "statistics": [dict(vars(running)) for running in statistics],
            "random": (random.getstate(), np.random.get_state()),
            "counters": (
                model.num_timesteps,
                model._n_updates,
                model._episode_num,
                [e["r"] for e in model.ep_info_buffer],
            ),
        }
        self.oldest = getattr(self, "oldest", None) or copy.deepcopy(self.newest)
        super()._on_rollout_start()


def stopped_at(steps, *overrides, callback="toys.Spy"):
    with pytest.raises(RuntimeError, match="a bug in a callback"):
        train(*overrides, f"callbacks=[{{_target_:{callback},fail_at:{steps}}}]")
    return Spy.last


def resume(*overrides, run="run"):
    assert main([f"resume={run}", *overrides]) == 0
    return summary_of(run)


def test_dqn_stopped_at_60_percent_has_the_schedules_of_an_unbroken_run():
    train(*DQN, "algo.target_update_interval=200", spy(), output="whole")
    whole = Spy.last
    first = stopped_at(960, *DQN, "algo.target_update_interval=200")
    assert resume(spy())["steps"] == 1600
    second = Spy.last
    assert first.schedule[:-1] + second.schedule == whole.schedule
    assert second.model._n_calls == whole.model._n_calls
    assert second.model.replay_buffer.size() == whole.model.replay_buffer.size()


@pytest.mark.parametrize("algo", ["ppo", "a2c", "dqn", "sac", "td3"])
def test_all_of_the_learners_state_comes_back_without_pickle(algo):
    overrides = [
        "env.id=toy_envs:Dice",
        "env.kwargs.observed=parts",
        "normalize=true",
        f"algo={algo}",
        "steps=192",
        "eval.episodes=0",
    ]
    overrides += ["algo.policy_kwargs.net_arch=[8]", f"env.kwargs.played={'discrete' if algo == 'dqn' else 'box'}"]
    overrides += ["algo.n_steps=8"] if algo in ("ppo", "a2c") else ["algo.buffer_size=96", "algo.batch_size=8"]
    before = stopped_at(128, *overrides, callback="test_resume.Snapshot").newest
    unpickled = []
    sys.addaudithook(lambda event, about: unpickled.append(about) if event == "pickle.find_class" else None)
    resume("callbacks=[{_target_:test_resume.Snapshot}]")
    assert not unpickled
    after = Spy.last.oldest
    np.testing.assert_equal(
        *(
            torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().numpy(), state)
            for state in (after, before)
        )
    )


def test_logs_go_back_to_the_checkpoint_so_that_no_row_is_lost_or_doubled(tmp_path):
    overrides = ("env.id=toy_envs:Mimic", "algo.n_steps=10", "algo.batch_size=80", "steps=800", "eval.every=160")
    stopped_at(320, *overrides)
    kept = rows_of("run/progress.csv")
    with pytest.raises(RuntimeError):
        resume(spy(fail_at=560))
    # As after kill -9: the logs are ahead of the newest whole checkpoint, and end in half a line.
    newest = tmp_path / "run/checkpoints/000000000560.zip"
    newest.write_bytes(newest.read_bytes()[:5000])
    for name in ("episodes.csv", "progress.csv"):
        with open(f"run/{name}", "a") as file:
            file.write("640,3")
    resume("callbacks=[]")

    rows = rows_of("run/progress.csv")
    assert rows[:4] == kept and all(row["train/loss"] for row in rows[1:])
    assert [(int(row["time/total_timesteps"]), int(row["time/iterations"])) for row in rows] == [
        (80 * n, n) for n in range(1, 11)
    ]
    episodes = [(int(row["step"]), int(row["replica"])) for row in rows_of("run/episodes.csv")]
    assert episodes == [(step, replica) for step in range(40, 801, 40) for replica in range(8)]
    events = EventAccumulator("run").Reload()
    assert [event.step for event in events.Scalars("rollout/ep_rew_mean")] == list(range(80, 801, 80))
    assert [event.step for event in events.Scalars("eval/mean_reward")] == list(range(160, 801, 160))


def test_a_finished_run_goes_further_with_new_episodes_and_keeps_its_best_score():
    best = train(*PPO, spy())["best_mean_reward"]
    seeds = Spy.last.seeds
    assert resume()["steps"] == 256
    summary = resume("steps=512", "checkpoint.keep=2", "env.max_episode_steps=null")
    assert summary["steps"] == 512 and summary["best_mean_reward"] >= best
    assert not set(seeds) & set(Spy.last.seeds)
    assert [file.stem for file in sorted(Path("run/checkpoints").iterdir())] == ["000000000256", "000000000512"]
    assert len(rows_of("run/progress.csv")) == 8


@pytest.mark.parametrize(
    "override",
    ["algo.gamma=0.5", "algo=dqn", "env.replicas=4", "normalize=false", "seed=1", "steps=64", "output=other"],
)
def test_a_change_that_cannot_be_honoured_is_refused_by_name(override, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", "run")
    before = {file: file.read_bytes() for file in tmp_path.rglob("[!.]*") if file.is_file()}
    with pytest.raises(GymwireError, match=override.partition("=")[0]):
        resume(override)
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("[!.]*") if file.is_file()}


def test_two_processes_cannot_write_one_folder():
    train(*PPO)
    with filelock.FileLock("run/.lock"):
        other = subprocess.run([sys.executable, ROOT / "train/run.py", "resume=run"], capture_output=True, text=True)
    assert other.returncode == 1 and "Another process is writing" in other.stderr


def test_a_run_of_format_1_opens_whole():
    """The fixture is never made again: every later release must open it as it is."""
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", "run")
    stored, episodes = summary_of("run"), rows_of("run/episodes.csv")
    assert evaluate.main(["run=run", "policy=best", "output=scored"]) == 0
    assert summary_of("scored")["eval_mean_reward"] == stored["best_mean_reward"]
    assert load_policy("run").model.get_vec_normalize_env().obs_rms.count == pytest.approx(256)
    assert resume("steps=320", spy())["steps"] == 320
    assert Spy.last.model.replay_buffer.size() == 160 and Spy.last.model.replay_buffer.rewards[:160].all()
    assert rows_of("run/episodes.csv")[: len(episodes)] == episodes


def test_a_later_format_is_refused():
    Path("run").mkdir()
    Path("run/run.json").write_text('{"format": 3}')
    with pytest.raises(GymwireError, match="Upgrade Gymwire"):
        resume()


def test_a_run_finds_its_callbacks_from_another_folder(tmp_path):
    (tmp_path / "mine.py").write_text("from toys import Spy as Mine")
    train(*PPO, "callbacks=[{_target_:mine.Mine}]")
    sys.path.remove(str(tmp_path))
    del sys.modules["mine"]
    (tmp_path / "elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):
        assert resume("steps=320", run="../run")["steps"] == 320
