import contextlib
import os
import re
import resource
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from machines import s3_environment
from s3fs import S3FileSystem
from support import rows_of, summary_of, train, wait_until

from gymwire.envs.errors import GymwireError
from gymwire.train.commands import evaluate
from gymwire.train.runs.storage import Mirror

SHORT = ("env.id=CartPole-v1", "env.replicas=2", "algo.n_steps=64", "eval.episodes=3", "checkpoint.keep=1")
UPLOAD = "import pathlib, gymwire.train.runs.storage as s; s.Mirror({!r}).upload(pathlib.Path('run'))"
OLD = {"run.json": b"{}", "policy/model.zip": b"old", "checkpoints/1.zip": b"old"}


@pytest.fixture(scope="module")
def s3_port(tmp_path_factory):
    log = tmp_path_factory.mktemp("s3") / "log"
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", "0"]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as server, pytest.MonkeyPatch.context() as patch:
        try:
            found = wait_until(lambda: re.search(r"Running on (http://127.0.0.1:(\d+))\D", log.read_text()))
            for name, value in s3_environment(found[1]).items():
                patch.setenv(name, value)
            S3FileSystem().mkdir("bucket")
            yield int(found[2])
        finally:
            S3FileSystem.clear_instance_cache()
            server.kill()


@pytest.fixture(params=["file", pytest.param("s3", marks=pytest.mark.slow)])
def url(request, tmp_path):
    if request.param == "file":
        return f"file://{tmp_path}/mirror"
    request.getfixturevalue("s3_port")
    return f"s3://bucket/{tmp_path.name}"


def write_run(files):
    for file in Path("run").glob("**/*.*"):
        file.unlink()
    for name, data in files.items():
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_bytes(data)
    return Path("run")


def fetched(url):
    folder = Path(os.urandom(4).hex())
    Mirror(url).download(folder)
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_the_mirror_follows_the_folder(url):
    mirror = Mirror(url)
    mirror.upload(write_run({**OLD, "summary.json": b"{}", ".lock": b""}))
    assert fetched(url) == {**OLD, "summary.json": b"{}"}
    resumed = {"run.json": b"{}", "policy/model.zip": b"newer", "checkpoints/2.zip": b"newer"}
    mirror.upload(write_run(resumed))
    assert fetched(url) == resumed


def test_another_run_is_never_overwritten(url):
    Mirror(f"{url}2").upload(write_run(OLD))
    Mirror(url).claim()
    with pytest.raises(GymwireError, match="There is no run at"):
        fetched(url)
    with pytest.raises(GymwireError, match=r"not empty.*resume="):
        Mirror(f"{url}2/").claim()


@pytest.mark.slow
def test_a_mistyped_bucket_is_refused_and_not_created(s3_port):
    with pytest.raises(GymwireError, match="s3://bukcet/run"):
        Mirror("s3://bukcet/run").claim()
    assert S3FileSystem().ls("", refresh=True) == ["bucket"]


def test_an_unknown_scheme_is_refused_without_showing_its_password():
    with pytest.raises(GymwireError, match="Cannot open nosuch://me:<redacted>@host/run"):
        Mirror("nosuch://me:hunter2@host/run")


@pytest.mark.parametrize("large", ["policy/model.zip", "checkpoints/2.zip"])
def test_an_upload_that_fills_the_disk_leaves_the_last_checkpoint_whole(tmp_path, large):
    url = f"file://{tmp_path}/mirror"
    Mirror(url).upload(write_run(OLD))
    new = {"run.json": b"{}", "policy/model.zip": b"old", "checkpoints/2.zip": b"new", large: bytes(2**21)}
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    folder = write_run(new)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limit[1]))
    try:
        with pytest.raises(GymwireError, match="Cannot write to"):
            Mirror(url).upload(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert fetched(url) == OLD

    later = {"run.json": b"{}", "policy/model.zip": b"later", "checkpoints/3.zip": b"later"}
    Mirror(url).upload(write_run(later))
    assert {str(file.relative_to("mirror")) for file in Path("mirror").rglob("*.*")} == later.keys()


@contextlib.contextmanager
def stalling_link(port, after_bytes):
    """Yields the URL of a relay to the port, and an event that is set once it has stopped passing data on."""
    stalled, passed, sockets = threading.Event(), [], [socket.create_server(("127.0.0.1", 0))]

    def relay(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                passed.append(len(data))
                if sum(passed) > after_bytes:
                    return stalled.set()
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
        return None

    def serve():
        with contextlib.suppress(OSError):
            while True:
                ends = sockets[0].accept()[0], socket.create_connection(("127.0.0.1", port))
                sockets.extend(ends)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=relay, args=pair, daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{sockets[0].getsockname()[1]}", stalled
    finally:
        for each in sockets:
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_an_upload_that_is_killed_halfway_leaves_the_last_checkpoint_whole(s3_port):
    url = "s3://bucket/killed"
    Mirror(url).upload(write_run(OLD))
    write_run({"run.json": b"{}", "policy/model.zip": b"old", "checkpoints/2.zip": bytes(2**21)})
    with (
        stalling_link(s3_port, 2**20) as (link, stalled),
        subprocess.Popen([sys.executable, "-c", UPLOAD.format(url)], env=os.environ | s3_environment(link)) as uploader,
    ):
        was_halfway = stalled.wait(90)
        uploader.kill()
    assert was_halfway and fetched(url) == OLD


@pytest.mark.slow
def test_a_run_is_resumed_and_evaluated_from_its_url_alone(s3_port, monkeypatch):
    url = "s3://bucket/travelled"
    train(*SHORT, "steps=256", f"storage={url}", output="first")
    first = rows_of("first/episodes.csv")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    summary = train(f"resume={url}", "steps=512", output="second")
    assert summary["steps"] == 512
    assert first and rows_of("second/episodes.csv")[: len(first)] == first
    assert [name for name in Mirror(url).names() if name.startswith("checkpoints")] == ["checkpoints/000000000512.zip"]

    for policy in ("last", "512"):
        assert evaluate.main([f"run={url}", f"policy={policy}", f"output={policy}", "video=false"]) == 0
        assert summary_of(policy)["eval_mean_reward"] == summary["eval_mean_reward"]
    with pytest.raises(GymwireError, match="no policy=256"):
        evaluate.main([f"run={url}", "policy=256"])
