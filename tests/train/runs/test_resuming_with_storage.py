"""Storage never goes backwards, and a damaged checkpoint costs only the steps since the one before it."""

import contextlib
import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import fsspec
import pytest
from support import ROOT, Command, rows_of, summary_of, train, wait_until

from gymwire.envs.errors import GymwireError
from gymwire.train.cli.train import main

pytestmark = pytest.mark.slow

QUICK = ("env.id=toy_envs:Dice", "env.replicas=2", "algo.n_steps=32", "algo.n_epochs=1", "eval.episodes=0")
NEWEST = "checkpoints/000000000128.zip"


def resume(source, *overrides):
    assert main([f"resume={source}", *overrides]) == 0


def contents(place):
    """Every byte of a folder or a URL."""
    files, root = fsspec.url_to_fs(place)
    files.invalidate_cache()
    return {path[len(root) + 1 :]: files.cat_file(path) for path in files.find(root) if not path.endswith(".lock")}


def visible(place):
    return {name: data for name, data in contents(place).items() if not name.startswith(".")}


def put(place, name, data):
    with fsspec.open(f"{place}/{name}", "wb") as file:
        file.write(data)


def assert_refused(url, folder, message, *overrides):
    before = contents(url), contents(folder)
    with pytest.raises(GymwireError, match=message):
        resume(folder, *overrides)
    assert (contents(url), contents(folder)) == before


def test_an_old_copy_is_refused(url):
    train(*QUICK, "steps=64", f"storage={url}", output="old")
    resume(url, "steps=256", "output=new")
    message = f"is newer than old: storage has 256 steps, and the folder 64.*resume={url}"
    assert_refused(url, "old", message)
    assert_refused(url, "old", message, "steps=512")


@pytest.mark.parametrize("steps", [128, 192, 256])
def test_a_copy_that_was_trained_apart_is_refused(url, steps):
    train(*QUICK, "steps=64", f"storage={url}", output="apart")
    resume(url, "steps=192", "output=new")
    resume("apart", f"steps={steps}", "storage=null")
    assert_refused(url, "apart", f"trained apart.*storage has 192 steps, and the folder {steps}", f"storage={url}")


def test_another_run_at_the_url_is_refused(url):
    train(*QUICK, "steps=128", f"storage={url}", output="mine")
    fsspec.url_to_fs(url)[0].rm(url, recursive=True)
    train("env.id=toy_envs:Dice", "algo=dqn", "steps=64", "eval.episodes=0", f"storage={url}", output="theirs")
    assert_refused(url, "mine", "holds another run: storage has 64 steps, and the folder 128")


def test_files_that_are_no_run_are_not_overwritten(url):
    train(*QUICK, "steps=64")
    put(url, "config.yaml", b"somebody's")
    assert_refused(url, "run", "is not empty", f"storage={url}")


def test_a_folder_that_is_ahead_of_its_storage_resumes(url):
    train(*QUICK, "steps=64", f"storage={url}")
    resume(url, "output=only-scored")
    resume("run", "steps=128", "storage=null")
    resume("run", "steps=192", f"storage={url}")
    assert summary_of("run")["steps"] == 192 and visible(url) == visible("run")


def test_the_storage_itself_is_not_resumed_as_a_folder(tmp_path):
    train(*QUICK, "steps=64", "storage=mirror")
    assert_refused("mirror", "mirror", f"resume=file://{tmp_path}/mirror")


def write_format_1(url):
    """A run with 256 steps and its mirror, with neither a history nor commits."""
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", "run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("storage: null", f"storage: {url}"))
    for name, data in contents("run").items():
        put(url, name, data)


@pytest.mark.parametrize("from_url", [False, True])
def test_a_mirror_of_format_1_resumes(url, from_url):
    write_format_1(url)
    folder = "fetched" if from_url else "run"
    resume(url if from_url else folder, "steps=320", f"output={folder}")
    assert summary_of(folder)["steps"] == 320 and visible(url) == visible(folder)


def test_a_mirror_of_format_1_is_protected_by_its_step_count(url):
    write_format_1(url)
    Path("run/checkpoints/000000000256.zip").unlink()
    assert_refused(url, "run", "is newer than run: storage has 256 steps, and the folder 0")


def without(member):
    def rewrite(data):
        result = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(result, "w") as target:
            for name in source.namelist():
                if name != member:
                    target.writestr(name, source.read(name))
        return result.getvalue()

    return rewrite


def flipped(data):
    at = zipfile.ZipFile(io.BytesIO(data)).getinfo("policy.pth").header_offset + 2000
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "flipped": flipped,
    "empty": lambda _: b"",
    "no state": without("gymwire/state.json"),
    "no optimizer": without("policy.optimizer.pth"),
}


def damage(place, how, name=NEWEST):
    data = DAMAGE[how](contents(place)[name])
    put(place, name, data)
    return data


def train_to_128(*overrides):
    """With checkpoints at 0, 64 and 128 steps. The folder `at-64` is a copy from the middle."""
    train(*QUICK, "steps=64", *overrides)
    shutil.copytree("run", "at-64")
    resume("run", "steps=128")


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_checkpoint_is_kept_and_never_counts_as_the_newest(how, capsys):
    train_to_128()
    data = damage("run", how)
    resume("run", "steps=64", "checkpoint.keep=1")
    said = capsys.readouterr()
    assert "at 128 steps in run is damaged" in said.err and "Resuming run from 64 steps" in said.out
    sound, kept = sorted(Path("run/checkpoints").iterdir())
    assert sound.name == "000000000064.zip" and kept.read_bytes() == data and kept.name in said.err

    resume("run", "steps=192")
    assert "damaged" not in capsys.readouterr().err and kept.exists()
    assert [row["time/total_timesteps"] for row in rows_of("run/progress.csv")] == ["64", "128", "192"]


@pytest.mark.parametrize("how", ["truncated", "flipped", "no optimizer"])
@pytest.mark.parametrize("from_url", [False, True])
def test_a_damaged_checkpoint_in_storage_is_kept_and_stands_in_no_way(url, how, from_url, capsys):
    train_to_128(f"storage={url}")
    data = damage(url, how)
    folder = "fetched" if from_url else "at-64"
    resume(url if from_url else folder, "steps=64", "checkpoint.keep=1", f"output={folder}")
    assert capsys.readouterr().err.count(f"at 128 steps in {url} is damaged") == 1
    stored = visible(url)
    assert stored == visible(folder) and NEWEST not in stored and data in stored.values()


def test_a_damaged_local_checkpoint_does_not_cost_its_sound_copy_in_storage(url):
    train_to_128(f"storage={url}")
    damage("run", "flipped")
    assert_refused(url, "run", "is newer than run: storage has 128 steps, and the folder 64")


def test_a_run_with_no_sound_checkpoint_is_refused(url):
    train(*QUICK, "steps=128", "checkpoint.keep=1", f"storage={url}")
    damage("run", "flipped")
    assert_refused(url, "run", f"run has no complete checkpoint.*resume={url}")
    damage(url, "truncated")
    with pytest.raises(GymwireError, match="has no complete checkpoint"):
        resume(url, "output=fetched")
    assert not Path("fetched").exists()


@pytest.mark.parametrize("mistake", ["seed=1", "steps=1", "env.kwargs.observed=index"])
def test_a_refused_resume_of_a_url_leaves_nothing_in_the_way(url, mistake):
    train(*QUICK, "steps=64", f"storage={url}")
    before = contents(url)
    with pytest.raises(GymwireError):
        resume(url, mistake, "output=fetched")
    assert contents(url) == before and not Path("fetched").exists()
    resume(url, "steps=128", "output=fetched")


def test_a_resume_of_a_url_that_fails_in_training_keeps_its_folder(url):
    train(*QUICK, "steps=64", f"storage={url}")
    with pytest.raises(RuntimeError, match="a bug in a callback"):
        resume(url, "steps=256", "output=fetched", "callbacks=[{_target_:toys.Spy,fail_at:128}]")
    assert Path("fetched", NEWEST).exists()


def test_a_download_that_was_killed_leaves_nothing_in_the_way(tmp_path):
    url = f"file://{tmp_path}/mirror"
    train(*QUICK, "steps=64", f"storage={url}")
    script = f"""
import os, pathlib
from gymwire.train.runs.folder import RunFolder
from gymwire.train.runs.storage.mirror import Mirror
folder = RunFolder(pathlib.Path("fetched"))
with folder.locked(), folder.receiving() as incoming:
    Mirror({url!r}).download(incoming)
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=90)
    resume(url, "steps=128", "output=fetched")
    assert visible(url) == visible("fetched")


HOLD = """
import pathlib, time
from stable_baselines3.common.callbacks import BaseCallback

class Hold(BaseCallback):
    def _on_training_start(self):
        print("Holding", flush=True)

    def _on_step(self):
        deadline = time.monotonic() + 200
        while pathlib.Path("hold").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return True
"""


def held_command(*overrides):
    """Does not get past its first step while the file `hold` exists."""
    Path("holding.py").write_text(HOLD)
    Path("hold").touch()
    arguments = ("workers.count=0", "callbacks=[{_target_:holding.Hold}]", *overrides)
    return Command("run", *arguments, PYTHONPATH=f"{ROOT}/tests")


def test_a_run_that_is_resumed_elsewhere_while_it_lives_fails_and_keeps_its_folder(url):
    with held_command(*QUICK, "steps=256", f"storage={url}", "output=first") as first:
        first.wait_for("Holding")
        resume(url, "steps=128", "callbacks=[]", "output=second")
        Path("hold").unlink()
        assert first.wait() == 1
    assert "Error: Another run has taken over" in first.output and "Traceback" not in first.output
    assert visible(url) == visible("second")
    resume("first", "steps=320", "storage=null")


@pytest.mark.parametrize("resumed", [False, True])
def test_of_two_runs_that_start_together_one_wins(url, resumed):
    if resumed:
        train(*QUICK, "steps=64", f"storage={url}")
    how = (f"resume={url}",) if resumed else (*QUICK, f"storage={url}")
    with contextlib.ExitStack() as stack:
        runs = {name: stack.enter_context(held_command(*how, "steps=256", f"output={name}")) for name in "ab"}
        wait_until(lambda: all("Holding" in run.output or run.process.poll() for run in runs.values()))
        Path("hold").unlink()
        winner, loser = sorted(runs, key=lambda name: runs[name].wait())
    assert (runs[winner].wait(), runs[loser].wait()) == (0, 1)
    assert "Error: " in runs[loser].output and "Traceback" not in runs[loser].output
    assert visible(url) == visible(winner)


@pytest.mark.parametrize("from_url", [False, True])
def test_a_killed_run_resumes_at_once(url, from_url):
    arguments = (*QUICK, "steps=1e9", "checkpoint.every_s=0.01", "workers.count=0", f"storage={url}", "output=run")
    with Command("run", *arguments, PYTHONPATH=f"{ROOT}/tests"):
        wait_until(lambda: len(list(Path("run/checkpoints").glob("*.zip"))) > 1, interval_s=0.005)
    steps = int(max(Path("run/checkpoints").glob("*.zip")).stem) + 64
    folder = "fetched" if from_url else "run"
    resume(url if from_url else folder, f"steps={steps}", f"output={folder}")
    assert json.loads(visible(url)["summary.json"])["steps"] == steps and visible(url) == visible(folder)
