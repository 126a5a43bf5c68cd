"""The commands as users run them: their output, signals, and what they leave behind."""

import ipaddress
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import ROOT, Command, rows_of, summary_of, train, wait_until

from gymwire.train import load_policy
from gymwire.train.cli.train import main

pytestmark = pytest.mark.slow


def test_the_default_job_learns_on_a_private_ray_and_leaves_nothing_behind():
    with Command("run", RAY_ADDRESS="127.0.0.1:1") as job:
        job.wait_for("steps/s")
        processes = job.processes()
        addresses = {link.laddr.ip for each in processes for link in each.net_connections("tcp")}
        assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
        server = next(each for each in processes if each.name() == "gcs_server")
        assert server.environ()["RAY_AUTH_MODE"] == "token" and len(server.environ()["RAY_AUTH_TOKEN"]) == 64
        workers = [each for each in processes if "GymwireWorker" in each.cmdline()[0]]
        assert len(workers) == 2 and not any("libtorch" in part.path for part in workers[0].memory_maps())
        assert workers[0].nice() == os.nice(0)
        temporary = Path(server.environ()["HOME"])
        assert temporary.stat().st_mode & 0o077 == 0

        assert job.wait() == 0, job.output
        assert not job.processes() and not temporary.exists()
    (run,) = Path("runs").iterdir()
    assert summary_of(run)["eval_mean_reward"] >= 475
    assert re.search(r"[\d,]+/100,000 steps \| [\d,]+ steps/s \| mean reward [\d.]+ \| 0:\d\d:\d\d left", job.output)
    assert job.output.endswith(f"Run folder: {run}\nNext: python {ROOT}/train/evaluate.py run={run}\n")

    with Command("evaluate", f"run={run}", "output=scored") as evaluation:
        assert evaluation.wait() == 0, evaluation.output
        assert not evaluation.processes()
    assert summary_of("scored")["eval_mean_reward"] >= 475 and "95% confidence" in evaluation.output


@pytest.mark.skipif(
    os.geteuid() or not shutil.which("strace"), reason="needs root, for a network namespace, and strace"
)
def test_a_sweep_uses_one_ray_that_tries_to_reach_nothing_outside():
    traced = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,execve",
        "-o",
        "calls",
        sys.executable,
        ROOT / "train/run.py",
    ]
    sweep = [
        "-m",
        "env.id=CartPole-v1",
        "steps=64",
        "algo.n_steps=8",
        "algo.batch_size=64,1e9",
        "seed=0,1",
        "output=sweep",
        "eval.episodes=1",
    ]
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    output = subprocess.check_output([*isolated, *traced, *sweep], text=True, timeout=250)
    calls = Path("calls").read_text()
    assert set(re.findall(r'inet_(?:addr|pton)\((?:AF_INET6, )?"([^"]+)"', calls)) <= {
        "127.0.0.1",
        "::1",
        "::ffff:127.0.0.1",
    }
    assert len(re.findall(r'execve\("[^"]*/gcs_server"', calls)) == 1
    score = summary_of("sweep/1")["eval_mean_reward"]
    assert re.search(rf"algo.batch_size=64 seed=1 +{score:.2f} +[\d,]+ +sweep/1", output)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gets_a_checkpoint_and_the_run_resumes_on_other_workers(number):
    with Command("run", "output=run", "steps=1e7") as job:
        job.wait_for("steps/s")
        # As a terminal or a scheduler does it: to the whole group.
        os.killpg(job.process.pid, number)
        assert job.wait() == 128 + number, job.output
        wait_until(lambda: not job.processes(), 5)
    steps = summary_of("run")["steps"]
    assert steps and "Continue with resume=run" in job.output and "Traceback" not in job.output
    assert main(["resume=run", f"steps={steps + 256}", "workers.count=0", "eval.episodes=0"]) == 0
    assert summary_of("run")["steps"] == steps + 256


def test_an_error_is_one_message_and_leaves_nothing_behind():
    with Command("run", "env.launch=python -c 'exit(\"no licence\")' %port%") as job:
        assert job.wait() == 1
        assert not job.processes()
    assert "ended with code 1" in job.output and "no licence" in job.output and "Traceback" not in job.output


def test_nothing_but_rays_agents_outlives_a_killed_learner():
    through_a_shell = f"sh -c '{sys.executable} -m gymwire.envs.examples.simulator cartpole --port %port%; true'"
    with Command("run", "output=run", "steps=1e7", f"env.launch={through_a_shell}") as job:
        job.wait_for("steps/s")
        home = next(each for each in job.processes() if each.name() == "gcs_server").environ()["HOME"]
        job.process.kill()

        def others():
            try:
                return [each for each in job.processes() if "agent" not in " ".join(each.cmdline()).lower()]
            except psutil.Error:
                return True

        wait_until(lambda: not others(), 30)
    shutil.rmtree(home, ignore_errors=True)


@pytest.mark.parametrize("pace", ["even", "free"])
def test_a_kill_during_a_save_loses_nothing_before_it(pace):
    overrides = [
        f"pace={pace}",
        "env.id=toy_envs:Dice",
        "env.kwargs.observed=image",
        "algo=dqn",
        "algo.buffer_size=4000",
        "algo.gradient_steps=0",
    ]
    overrides += ["workers.count=0", "output=run", "steps=1e7", "checkpoint.every_s=0", "eval.episodes=0"]
    steps = 0
    for partial in ("checkpoints/.*.partial", "policy/.*.partial"):
        with Command("run", *overrides, PYTHONPATH=str(ROOT / "tests")) as job:
            job.wait_for("steps/s")
            while True:
                wait_until(lambda: list(Path("run").glob(partial)), interval_s=0.001)  # noqa: B023
                job.process.send_signal(signal.SIGSTOP)
                if list(Path("run").glob(partial)):
                    break
                job.process.send_signal(signal.SIGCONT)
        newest = int(max(Path("run/checkpoints").glob("[0-9]*")).stem)
        assert newest >= steps and load_policy("run").model and load_policy("run", newest).model
        steps, overrides = newest, ["resume=run"]
    assert main(["resume=run", f"steps={steps + 32}"]) == 0
    logged = [(int(row["step"]), row["replica"]) for row in rows_of("run/episodes.csv")]
    # At a free pace, a replica may end two episodes in one call of the callbacks.
    assert len(logged) == len(set(logged)) or pace == "free"
    assert logged == sorted(logged, key=lambda entry: entry[0]) and not list(Path("run").glob("**/.*.partial"))


@pytest.mark.skipif(os.geteuid(), reason="needs root, to mount a small disk")
def test_a_full_disk_leaves_the_last_checkpoint_whole():
    Path("disk").mkdir()
    train("env.id=CartPole-v1", "algo=dqn", "algo.gradient_steps=0", "steps=512", "eval.episodes=0", output="begun")
    job = f"{sys.executable} {ROOT}/train/run.py resume=disk/run steps=1e7 checkpoint.every_s=0"
    script = f"mount -t tmpfs -o size=800k none disk && cp -r begun disk/run && {job}; cp -r disk/run run"
    result = subprocess.run(["unshare", "--mount", "sh", "-c", script], capture_output=True, text=True, timeout=200)
    assert "No space left" in result.stderr and "Traceback" not in result.stderr
    steps = int(max(Path("run/checkpoints").iterdir()).stem)
    assert steps >= 512 and main(["resume=run", f"steps={steps + 32}", "eval.episodes=0"]) == 0


def test_a_terminal_gets_a_bar():
    primary, secondary = pty.openpty()
    command = [
        sys.executable,
        ROOT / "train/run.py",
        "env.id=CartPole-v1",
        "workers.count=0",
        "steps=512",
        "algo.n_steps=8",
    ]
    subprocess.run(
        command, stdout=secondary, check=True, timeout=200, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    )
    screen = os.read(primary, 65536).decode()
    assert "━━━" in screen and "512/512 steps" in screen
