import json
import os
import re
import shutil
import subprocess

import pytest
from machines import DOCKERFILE
from support import ROOT


def test_the_image_runs_as_a_plain_user_who_owns_the_runs_folder():
    user = re.findall(r"^USER (\w+)", DOCKERFILE, re.MULTILINE)[-1]
    assert user not in ("root", "0")
    assert f"install -d -o {user} -g {user} /runs" in DOCKERFILE and "ENV GYMWIRE_RUNS=/runs" in DOCKERFILE


def test_compose_needs_a_token_and_publishes_on_loopback_only():
    clients = ("docker-compose", "docker compose")
    works = [
        each for each in clients if not subprocess.run(f"{each} version", shell=True, capture_output=True).returncode
    ]
    if not works:
        pytest.skip("needs a Compose client")
    # Away from any .env in the checkout.
    shutil.copy(ROOT / "docker-compose.yml", ".")

    def config(token):
        command = [*works[0].split(), "config", "--format", "json"]
        return subprocess.run(command, env=os.environ | {"RAY_AUTH_TOKEN": token}, capture_output=True, text=True)

    refusal = config("")
    assert refusal.returncode and "RAY_AUTH_TOKEN" in refusal.stderr
    services = json.loads(config("mine").stdout)["services"]
    ports = {(port["host_ip"], port["target"]) for service in services.values() for port in service.get("ports", ())}
    assert ports == {("127.0.0.1", 8265), ("127.0.0.1", 6006)}
    assert all(service["init"] and service["healthcheck"]["test"] for service in services.values())
    assert not {"ports", "container_name"} & services["worker"].keys()
    for node in (services["head"], services["worker"]):
        assert node["environment"] == {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "mine"}
        assert int(node["shm_size"]) > int(re.search(r"object-store-memory=(\d+)", " ".join(node["command"]))[1])
    for reader in (services["head"], services["tensorboard"]):
        assert [(volume["source"], volume["target"]) for volume in reader["volumes"]] == [("runs", "/runs")]
