"""A user on a laptop, and the Compose file's cluster on other machines. The tests share it, in the order written."""

import contextlib
import json
import re
import shlex
import zipfile

import pytest
from machines import ADDRESSES, Cluster, can_make_machines
from support import ROOT, rows_of, summary_of, wait_until
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.event_file_writer import EventFileWriter

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DASHBOARD = "http://head:8265"
SUBMIT = ("python", ROOT / "train/submit.py", f"address={DASHBOARD}")
SHORT = ("steps=256", "algo.n_steps=32", "algo.batch_size=64", "env.replicas=4", "eval.episodes=0")
SECRET = "sesame-4f9c1e"

PROJECT = {
    "envs/mine.py": """
import asyncio, json, socket
from pathlib import Path
import gymwire.envs, sdk
from gymwire.envs.examples.cartpole import CartPole

class Mine(CartPole):
    async def reset(self, seed=None):
        if "witness" in self.kwargs:
            seen = {**self.kwargs, **self.connection_info, "ours": [gymwire.envs.__file__, sdk.__file__]}
            Path(self.kwargs["witness"], socket.gethostname()).write_text(json.dumps(seen))
        if "crash" in self.kwargs:
            raise ValueError(f"no way with {self.connection_info}")
        return await super().reset(seed)

    async def step(self, action):
        if "brake" in self.kwargs and Path(self.kwargs["brake"]).exists():
            await asyncio.sleep(0.05)
        return await super().step(action)

    def reward(self, observe, action):
        return 2.0
""",
    "conf/env/mine.yaml": """
id: envs.mine:Mine
launch: ./simulator %port%
connection:
  url: ws://127.0.0.1:%port%
""",
    "simulator": '#!/bin/sh\nexec python -m gymwire.envs.examples.simulator cartpole --port "$1"\n',
}


def write_project(folder):
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "simulator").chmod(0o755)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not can_make_machines():
        pytest.skip("needs root, iproute2 and namespaces")
    with contextlib.ExitStack() as stack:
        cluster = Cluster(tmp_path_factory.mktemp("cluster"), stack)
        write_project(cluster.project)
        s3 = cluster.laptop.start("moto_server", "--host", ADDRESSES["laptop"], "--port", 9000)
        cluster.head = cluster.up("head")
        cluster.wait_until_healthy()
        cluster.node1 = cluster.up("worker", "node1", RAY_OVERRIDE_RESOURCES='{"seat": 2}')
        cluster.node2 = cluster.up("worker", "node2", RAY_OVERRIDE_LABELS='{"site": "lab"}')
        cluster.wait_until_healthy()
        s3.wait_for("Running on")
        cluster.laptop.run("python", "-c", "import s3fs; s3fs.S3FileSystem().mkdir('bucket')")
        yield cluster


def submit(cluster, *overrides, **how):
    return cluster.laptop.start(*SUBMIT, "env=mine", *overrides, cwd=cluster.project, **how)


def hosts_in(output):
    return sorted(re.findall(r"worker \d+: \d+ replicas? on (\w+)", output))


def test_the_nodes_cannot_read_the_users_files(cluster):
    file = cluster.project / "envs/mine.py"
    assert "class Mine" in cluster.laptop.run("cat", file)
    for machine in (cluster.head, cluster.node1, cluster.node2):
        assert "No such file" in machine.run("cat", file, status=1)


def test_a_client_without_the_token_is_refused(cluster):
    without = submit(cluster, RAY_AUTH_MODE=None, RAY_AUTH_TOKEN=None)
    wrong = submit(cluster, RAY_AUTH_TOKEN="0" * 64)
    bare = submit(cluster, RAY_AUTH_MODE="disabled", RAY_AUTH_TOKEN=None)
    for client in (without, wrong, bare):
        output = client.finish(1)
        assert "is missing or wrong" in output and "Submitted" not in output and "Traceback" not in output


def test_labelled_workers_get_the_users_code_and_overrides_unchanged(cluster, tmp_path):
    texts = {"shell": f"$(touch {tmp_path}/ran); `id` $HOME | &", "quotes": 'it\'s "so" [a] {b}', "zh": "左 右，上"}
    overrides = [f"env.kwargs.{key}={text}" for key, text in texts.items()]
    overrides += ["env.kwargs.list=[1,'a b',{c:2}]", f"env.connection.headers.Authorization=Bearer {SECRET}"]
    overrides += ["pace=free"]
    output = submit(cluster, *SHORT, *overrides, f"env.kwargs.witness={tmp_path}", "workers.labels.site=lab").finish()

    assert hosts_in(output) == ["node2", "node2"]
    assert [file.name for file in tmp_path.iterdir()] == ["node2"]
    seen = json.loads((tmp_path / "node2").read_text())
    assert seen.items() >= {**texts, "list": [1, "a b", {"c": 2}]}.items()
    assert seen["headers"] == {"Authorization": f"Bearer {SECRET}"}
    assert all("working_dir_files" in file for file in seen["ours"])
    (folder,) = cluster.volume.glob("*_mine_ppo")
    assert f"Run folder: {folder}" in output and summary_of(folder)["finished"]
    assert SECRET not in output + (folder / "config.yaml").read_text()


def test_large_weights_reach_a_node_once_however_many_workers_it_has(cluster):
    iterations, weights_bytes, before = 20, 512 * 512 * 4, cluster.node1.bytes_received()
    training = (f"steps={iterations * 128}", "algo.n_epochs=1", "algo.policy_kwargs.net_arch={pi:[512,512],vf:[8]}")
    output = submit(cluster, *SHORT, *training, "workers.resources.seat=1").finish()
    assert hosts_in(output) == ["node1", "node1"]
    assert 1 <= (cluster.node1.bytes_received() - before) / (iterations * weights_bytes) < 1.5


def test_a_failed_job_fails_the_command_and_shows_no_secret(cluster):
    header = f"env.connection.headers.Authorization=Bearer {SECRET}"
    output = submit(cluster, *SHORT, header, "env.kwargs.crash=true", "workers.resources.seat=1", "workers.count=1")
    output = output.finish(1)
    assert "no way with" in output and "FAILED" in output
    listing = cluster.laptop.run("ray", "job", "list", "--address", DASHBOARD)
    assert "no way with" in listing
    assert SECRET not in output + listing
    cluster.head.run("grep", "-rlF", SECRET, "/run/ray/session_latest/logs", status=1)


def test_a_request_that_cannot_fit_says_what_to_change(cluster):
    output = submit(cluster, *SHORT, "workers.count=1", "workers.resources.seat=3", "workers.wait_s=2").finish(1)
    assert re.search(
        r"in 2 s.*asks for.* 3 seat.* has .*2 seat free.*workers\.resources\.seat.*workers\.wait_s", output
    )


def test_a_detached_job_that_is_stopped_can_be_resumed(cluster):
    folder = cluster.volume / "paused"
    output = submit(cluster, *SHORT, "steps=1e9", "workers.resources.seat=1", "output=paused", "detach=true").finish()
    follow, stop = (shlex.split(re.search(f"{verb}: +(.*)", output)[1]) for verb in ("follow", "stop"))
    log = cluster.laptop.start(*follow, PYTHONUNBUFFERED="1")
    log.wait_for(r"steps/s")
    cluster.laptop.run(*stop)
    steps = int(re.search(r"Checkpoint at ([\d,]+) steps", log.finish())[1].replace(",", ""))
    assert hosts_in(log.output) == ["node1", "node1"]
    assert steps > 0 and not summary_of(folder)["finished"]

    output = cluster.laptop.run(*SUBMIT, "resume=paused", f"steps={steps + 128}", cwd=cluster.project)
    assert f"from {steps:,} steps" in output
    assert summary_of(folder)["finished"] and summary_of(folder)["steps"] >= steps + 128


def test_rays_own_submit_runs_the_checkout_and_keeps_the_results(cluster):
    job = ("ray", "job", "submit", "--address", DASHBOARD, "--working-dir", ROOT)
    output = cluster.laptop.run(*job, "--", "python", "train/run.py", *SHORT, "output=plain")
    assert hosts_in(output) == ["node1", "node2"]
    assert zipfile.is_zipfile(cluster.volume / "plain/policy/model.zip")
    assert cluster.head.run("find", "/run/ray", "-name", "plain") == ""


def test_ray_address_ships_the_project_from_the_head_to_the_nodes(cluster, tmp_path):
    write_project(tmp_path)
    cluster.head.run("sh", "-ec", f"mkdir project; mv {shlex.quote(str(tmp_path))}/* project")
    overrides = ("env=mine", *SHORT, "ray.address=head:6379", f"output={tmp_path}/run")
    output = cluster.head.run("gymwire", "train", *overrides, cwd="/run/home/project")
    assert hosts_in(output) == ["node1", "node2"]
    assert summary_of(tmp_path / "run")["steps"] == 256


def test_ray_address_on_a_machine_outside_the_cluster_says_to_submit(cluster):
    output = cluster.laptop.run("gymwire", "train", *SHORT, "ray.address=head:6379", status=1)
    assert "gymwire submit" in output and "Traceback" not in output


def test_clients_on_the_laptop_dial_the_head_and_play_on_both_nodes(cluster):
    client = "python", "-m", "gymwire.envs.examples.simulator", "cartpole", "--agents", 2, "--clients", 4
    cluster.laptop.start(*client, "--dial", f"ws://head:8765?token={SECRET}")
    env = "env.id=gymwire.envs.examples.crowds:CartPoles", "env.launch=null", "env.connection.url=ws://0.0.0.0:8765"
    door = "env.connection.listen=true", f"env.connection.token={SECRET}", "pace=even", "output=dialled"
    output = submit(cluster, *SHORT, *env, *door, "steps=512", "eval.episodes=4").finish()
    assert hosts_in(output) == ["node1", "node2"] and SECRET not in output
    assert {row["worker"] for row in rows_of(cluster.volume / "dialled/episodes.csv")} == {"0", "1"}
    assert summary_of(cluster.volume / "dialled")["eval_episodes"] == 4


def test_training_outlives_a_node_and_is_evaluated_from_storage(cluster, tmp_path):
    folder, url, brake = cluster.volume / "survivor", "s3://bucket/survivor", tmp_path / "brake"
    # Each worker takes a whole node, so the one that moves has to crowd the other.
    cpus = cluster.node1.run("python", "-c", "import ray._private.utils as u; print(u.get_num_cpus())").split()[-1]
    placement = (f"workers.cpus={cpus}", "output=survivor", f"storage={url}")
    # The replacement has to fetch weights of this size from the object store.
    training = ("steps=12800", "algo.policy_kwargs.net_arch=[192,192]", f"env.kwargs.brake={brake}")
    brake.touch()
    job = submit(cluster, *SHORT, *placement, *training)
    job.wait_for("steps/s")
    cluster.node2.close()
    brake.unlink()
    output = job.finish()

    assert hosts_in(output)[:2] == ["node1", "node2"]
    summary, loss = summary_of(folder), rows_of(folder / "faults.csv")[0]
    assert loss["kind"] == "worker"
    assert summary["finished"] and summary["steps"] == 12800
    later = [row for row in rows_of(folder / "episodes.csv") if int(row["step"]) > int(loss["step"]) + 1024]
    assert {row["replica"] for row in later} == set("0123")

    assert cluster.laptop.run("ls", cluster.volume) == ""
    evaluate = ("python", ROOT / "train/evaluate.py", f"run={url}", "eval.episodes=5", f"output={tmp_path}")
    cluster.laptop.run(*evaluate, cwd=cluster.project)
    assert summary_of(tmp_path)["steps"] == 12800
    # A random policy holds the pole for about 22 steps, at 2 a step.
    assert summary_of(tmp_path)["eval_mean_reward"] > 120


def test_tensorboard_serves_the_runs_in_the_volume(cluster):
    writer = EventFileWriter(str(cluster.volume / "shown"))
    writer.add_event(Event(summary={"value": [{"tag": "reward", "simple_value": 1}]}))
    writer.close()
    cluster.up("tensorboard")
    cluster.wait_until_healthy()
    fetch = "import urllib.request as r; print(r.urlopen('http://tensorboard:6006/data/runs').read())"
    assert wait_until(lambda: "shown" in cluster.laptop.run("python", "-c", fetch))
