"""Gymwire installed outside the checkout, into environments that borrow only its dependencies."""

import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml
from support import ROOT, rows_of, summary_of

pytestmark = pytest.mark.slow

OFFLINE = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
PACKAGES = ("conf", "envs", "train", "workers")


def run(*command, **how):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PIP_", "GIT_"))}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240, **how)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """What the image is built from."""
    folder = tmp_path / "source"
    folder.mkdir()
    for name in [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def clean(tmp_path, monkeypatch):
    """A folder named in a .pth file has its own .pth files left unread, our editable install among them."""
    venv.create(tmp_path / "clean", symlinks=True)
    (site,) = tmp_path.glob("clean/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir("project")
    programs = tmp_path / "clean/bin"
    assert run(programs / "python", "-c", "import importlib.util as u; print(u.find_spec('gymwire'))") == "None\n"
    return programs, site


def test_a_wheel_holds_every_file_and_trains_the_default_job(source, clean):
    programs, site = clean
    run(programs / "python", "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "../dist", source)
    run(programs / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", *Path("../dist").iterdir())
    for file in (file for name in PACKAGES for file in (source / name).rglob("*.*")):
        assert (site / "gymwire" / file.relative_to(source)).is_file()
    assert (site / "sdk/base/env.py").is_file() and not any((site / name).exists() for name in PACKAGES)
    shutil.rmtree(source)

    run(programs / "gymwire", "train", "steps=512", "eval.episodes=2")
    (folder,) = Path("runs").iterdir()
    assert summary_of(folder)["steps"] >= 512 and summary_of(folder)["eval_mean_reward"] > 0


def test_installed_from_git_the_users_modules_and_configs_win_and_reach_the_workers(source, clean):
    programs, _ = clean
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "."), (*identity, "commit", "--message", "All")):
        run("git", *words, cwd=source)
    run(programs / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", f"git+{source.as_uri()}")
    shutil.rmtree(source)
    # Each is named like a file of ours.
    files = {
        "envs/env.py": "from gymwire.envs.examples.cartpole import CartPole\n"
        "class Mine(CartPole):\n    def reward(self, observe, action): return self.kwargs['pay']\n",
        "conf/env/cartpole_ws.yaml": yaml.safe_dump(
            yaml.safe_load((ROOT / "conf/env/cartpole_ws.yaml").read_text())
            | {"id": "envs.env:Mine", "kwargs": {"pay": 7}}
        ),
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)

    output = run(programs / "gymwire", "train", "steps=512", "eval.episodes=0", "output=run")
    assert "worker 1:" in output
    episodes = rows_of("run/episodes.csv")
    assert episodes and all(float(row["reward"]) == 7 * int(row["length"]) for row in episodes)
