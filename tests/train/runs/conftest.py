import re
import subprocess
import sys

import pytest
from machines import s3_environment
from s3fs import S3FileSystem
from support import wait_until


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
