import contextlib
import itertools
import os
import resource
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from machines import s3_environment
from s3fs import S3FileSystem
from support import rows_of, summary_of, train

from gymwire.envs.errors import GymwireError
from gymwire.train.cli import evaluate
from gymwire.train.runs.storage.mirror import Mirror, StorageTaken

SHORT = ("env.id=CartPole-v1", "env.replicas=2", "algo.n_steps=64", "eval.episodes=3", "checkpoint.keep=1")
UPLOAD = "import pathlib, gymwire.train.runs.storage.mirror as s; s.Mirror({!r}).upload(pathlib.Path('run'))"
OLD = {"run.json": b"{}", "policy/model.zip": b"old", "checkpoints/1.zip": b"old"}


def write_run(files, folder="run"):
    for file in Path(folder).glob("**/*.*"):
        file.unlink()
    for name, data in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)
    return Path(folder)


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
    stored = {str(file.relative_to("mirror")) for file in Path("mirror").rglob("*") if file.is_file()}
    assert stored == {*later, ".uploads/2"}


class Interrupted:
    """A mirror's real file system, which runs `event` just before the call with the given number."""

    def __init__(self, mirror, number, event):
        self.files, self.calls_left, self.event = mirror._files, number, event
        mirror._files = self

    def __getattr__(self, name):
        if name not in ("invalidate_cache", "makedirs"):
            self.calls_left -= 1
            if self.calls_left == -1:
                self.event()
        return getattr(self.files, name)


def version(steps, writer):
    return dict.fromkeys(("run.json", f"checkpoints/{steps}.zip"), f"{writer} at {steps}".encode())


@pytest.mark.parametrize("failure", [SystemExit, OSError])
def test_an_upload_that_ends_at_any_point_is_all_or_nothing_and_blocks_no_later_one(url, failure):
    def fail():
        raise failure

    for number in itertools.count():
        place = f"{url}/{number}"
        mirror = Mirror(place)
        mirror.upload(write_run(version(1, "first")))
        files = Interrupted(mirror, number, fail)
        with contextlib.suppress(SystemExit, GymwireError):
            mirror.upload(write_run(version(2, "first")))
        if files.calls_left >= 0:
            break
        assert fetched(place) in (version(1, "first"), version(1, "first") | version(2, "first"), version(2, "first"))
        # A process that has ended is followed by another. One that only met an error tries again itself.
        (Mirror(place) if failure is SystemExit else mirror).upload(write_run(version(3, "later")))
        assert fetched(place) == version(3, "later")
        assert len(files.files.find(place)) == 3
    assert number > 5


@pytest.mark.parametrize("rival_uploads", [1, 2])
def test_a_rival_that_uploads_at_any_point_of_an_upload_is_never_overwritten(url, rival_uploads):
    for number in itertools.count():
        place = f"{url}/{number}"
        mirror = Mirror(place)
        mirror.upload(write_run(version(1, "first")))

        def take_over(place=place):
            rival = Mirror(place)
            for steps in range(2, 2 + rival_uploads):
                rival.upload(write_run(version(steps, "rival"), "rival"))

        files = Interrupted(mirror, number, take_over)
        with contextlib.suppress(StorageTaken):
            mirror.upload(write_run(version(2, "first")))
        if files.calls_left >= 0:
            break
        with pytest.raises(StorageTaken):
            mirror.upload(write_run(version(9, "first")))
        assert fetched(place) == version(1 + rival_uploads, "rival")
    assert number > 5


def test_of_two_that_found_a_url_empty_the_first_to_upload_keeps_it(url):
    slow, quick = Mirror(url), Mirror(url)
    slow.claim()
    quick.claim()
    quick.upload(write_run(version(1, "quick")))
    with pytest.raises(StorageTaken, match="Another run has taken over"):
        slow.upload(write_run(version(2, "slow")))
    assert fetched(url) == version(1, "quick")


def test_a_commit_that_was_left_empty_by_a_kill_changes_nothing(tmp_path):
    url = f"file://{tmp_path}/mirror"
    Mirror(url).upload(write_run(version(1, "first")))
    Path("mirror/.uploads/2").touch()
    assert fetched(url) == version(1, "first")
    Mirror(url).upload(write_run(version(2, "later")))
    assert fetched(url) == version(2, "later")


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
