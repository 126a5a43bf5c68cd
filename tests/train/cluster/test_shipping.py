import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import Command

from gymwire.envs.errors import GymwireError
from gymwire.train.cli import submit
from gymwire.train.cli.arguments import read_arguments
from gymwire.train.cluster.shipping import MAX_BYTES, shipment

ENV = "from gymwire.envs.examples.cartpole import CartPole as Mine\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def shipped(*overrides):
    """The user's files among those that would be sent."""
    runs = [config.settings for config in read_arguments(list(overrides)).configs()]
    for settings in runs:
        settings.env.source()
    with shipment(*runs) as folder:
        names = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    return {name for name in names if not name.startswith(("gymwire/", "sdk/"))}


@pytest.fixture
def nobody():
    """An address at which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_ignored_files_secrets_environments_and_runs_stay_at_home():
    write({".gitignore": "*.log", ".rayignore": "/data", "sub/.gitignore": "!kept.log"})
    write(
        dict.fromkeys(["a.py", "a.log", "sub/kept.log", "sub/data/x", "data/x", ".env", ".env.local", ".git/HEAD"], "")
    )
    write(dict.fromkeys(["py/pyvenv.cfg", "py/lib.py", "runs/a/run.json", "runs/a/policy/model.zip"], ""))
    Path("sub/loop").symlink_to("..")
    Path("broken").symlink_to("nowhere")
    assert shipped() == {"a.py", "sub/kept.log", "sub/data/x"}


@pytest.mark.parametrize(
    ("ignores", "needed", "overrides"),
    [
        ({".gitignore": "worlds/"}, "worlds/mine.py", ["env.id=worlds.mine:Mine"]),
        ({"worlds/.gitignore": "mine.py"}, "worlds/mine.py", ["env.id=worlds/mine.py:Mine"]),
        ({".gitignore": "helper.py"}, "helper.py", ["env.id=worlds.mine:Mine"]),
        # Python's usual .gitignore has this line.
        ({".gitignore": "env/"}, "conf/env/mine.yaml", []),
        ({".gitignore": "*.json"}, "map.json", ["env.launch=python sim.py --level=map.json"]),
        ({".gitignore": "*.json"}, "map.json", ["--multirun", "env.kwargs.level=map.json,none"]),
        ({".gitignore": "helper.py"}, "helper.py", ["env.launch=python -m helper"]),
        ({".gitignore": "worlds/"}, "worlds/mine.py", ["env.launch=[python,-m,worlds.mine]"]),
        ({"old/run.json": ""}, "old/model.zip", ["env.kwargs.opponent=old/model.zip"]),
    ],
)
@pytest.mark.slow
def test_a_needed_file_that_is_ignored_is_named_with_a_line_that_sends_it(ignores, needed, overrides):
    write({"worlds/mine.py": f"import helper\n{ENV}", "helper.py": "", "conf/env/mine.yaml": "", "map.json": ""})
    write({"old/model.zip": "", **ignores})
    with pytest.raises(GymwireError, match=f"needs {needed}") as refusal:
        shipped(*overrides)
    write({".rayignore": re.search(r"add the line (\S+)", str(refusal.value))[1]})
    assert needed in shipped(*overrides)


def test_an_env_file_outside_the_project_is_refused(monkeypatch):
    write({"mine.py": ENV, "project/notes.txt": ""})
    monkeypatch.chdir("project")
    with pytest.raises(GymwireError, match="will not be found on the cluster"):
        shipped("env.id=../mine.py:Mine")


def test_a_project_too_large_for_ray_is_refused():
    with open("data.bin", "wb") as sparse:
        sparse.truncate(MAX_BYTES + 1)
    with pytest.raises(GymwireError, match=r"too much to send.*\.rayignore"):
        shipped()


def test_the_shipped_gymwire_hides_an_installed_one():
    write({"installed/gymwire/__init__.py": "raise SystemExit('the installed one')"})
    with shipment() as folder:
        program = [sys.executable, "-c", "import gymwire.conf as c; print(c.__file__)"]
        found = subprocess.check_output(
            program, cwd=folder, env={"PYTHONPATH": Path("installed").absolute()}, text=True
        )
        assert Path(found.strip()).samefile(folder / "gymwire/conf/__init__.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stpes=10", "no setting stpes"),
        ("algo.n_stpes=10", "n_steps"),
        ("env.id=absent:Env", "no module 'absent'"),
        ("env.kwargs.level=map.json", "needs map.json"),
        ("address=head:8265", "address cannot be"),
    ],
)
def test_submit_checks_the_job_before_it_calls_the_cluster(nobody, override, message):
    write({".gitignore": "*.json", "map.json": ""})
    with pytest.raises(GymwireError, match=message):
        submit.main([f"address=http://{nobody}", override])


@pytest.mark.slow
def test_an_address_where_nothing_answers_is_named(nobody):
    only_there = "env.connection.headers.key=${oc.env:SET_ONLY_ON_THE_CLUSTER}"
    with (
        Command("submit", f"address=http://{nobody}", only_there, RAY_AUTH_TOKEN="0" * 64) as submitting,
        Command("run", f"ray.address={nobody}") as joining,
    ):
        assert submitting.wait() == joining.wait() == 1
    assert submitting.output.startswith(f"Error: No Ray dashboard answers at address=http://{nobody}")
    assert joining.output.startswith(f"Error: No Ray cluster answers at ray.address={nobody}")
