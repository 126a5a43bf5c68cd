"""The private Ray is used only if it is seen to listen on loopback and to want its token.

Each test starts a real Ray, altered as another version or a careless program might alter it.
"""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import trustme
from namespaces import needs_namespaces, run_isolated
from support import Command, wait_until

from gymwire.envs.errors import GymwireError
from gymwire.workers.hosts import ray_checks
from gymwire.workers.hosts.session import is_private, ray_session

pytestmark = [pytest.mark.slow, needs_namespaces]


def others_in_this_namespace():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if process.pid != os.getpid() and os.path.samefile(f"/proc/{process.pid}/ns/net", "/proc/self/ns/net"):
                found.append(process)
    return found


def print_refusal(alteration):
    import ray

    real_init, homes = ray.init, []

    def init(*arguments, **options):
        homes.append(Path.home())
        exec(alteration, {"os": os, "ray": ray, "socket": socket, "options": options})
        return real_init(*arguments, **options)

    ray.init, environment = init, dict(os.environ)
    with pytest.raises(GymwireError) as refused, ray_session():
        pass
    assert not ray.is_initialized() and not is_private()
    wait_until(lambda: not others_in_this_namespace(), 10)
    assert not any(home.exists() for home in homes)
    assert os.environ.get("RAY_AUTH_TOKEN") == environment.get("RAY_AUTH_TOKEN")
    print(refused.value)


def refusal_after(alteration, check=print_refusal, **environment):
    """The error's message, when the alteration is run just before Ray starts."""
    message = run_isolated(check, alteration, **environment)
    assert "workers.count=0" in message and "ray[default]==2." in message
    return message


def test_a_ray_that_listens_on_the_machines_address_is_refused():
    message = refusal_after(
        "assert os.system('ip address add 192.0.2.1/32 dev lo') == 0; options['_node_ip_address'] = '192.0.2.1'"
    )
    assert "listens beyond loopback" in message and "gcs_server on" in message and "raylet on" in message


@pytest.mark.parametrize(
    ("script", "kind"),
    [("dashboard/agent.py", "STREAM"), ("runtime_env/agent/main.py", "DGRAM"), ("default_worker.py", "STREAM")],
)
def test_one_open_socket_in_an_agent_or_a_worker_is_enough(script, kind):
    Path("sitecustomize.py").write_text(
        f"""
import socket, sys
if any(word.endswith({script!r}) for word in sys.orig_argv[:3]):
    opened = socket.socket(type=socket.SOCK_{kind})
    opened.bind(("0.0.0.0", 0))
    if opened.type == socket.SOCK_STREAM:
        opened.listen()
"""
    )
    message = refusal_after("")
    assert "ray::" in message and "on 0.0.0.0 port" in message and "gcs_server" not in message


def test_a_socket_that_ray_opens_in_the_driver_counts():
    assert "on 0.0.0.0 port 4567)" in refusal_after("ray.opened = socket.create_server(('0.0.0.0', 4567))")


def test_a_ray_that_wants_no_token_is_refused():
    message = refusal_after("os.environ['RAY_AUTH_MODE'] = 'disabled'", RAY_AUTH_MODE="disabled")
    assert "a call without the token was accepted" in message


def test_a_ray_that_was_imported_with_tokens_turned_off_is_refused():
    assert "disagree about the token" in refusal_after("", RAY_AUTH_MODE="disabled")


def test_a_ray_that_wants_another_token_is_refused():
    assert "a call with the token ended with UNAUTH" in refusal_after("os.environ['RAY_AUTH_TOKEN'] = 'a' * 64")


def test_a_token_that_cannot_be_tried_is_not_trusted():
    renamed = "from gymwire.workers.hosts import ray_checks; ray_checks.GCS_READ_METHOD += 'Renamed'"
    assert "ended with UNIMPLEMENTED" in refusal_after(renamed)


def test_a_ray_that_takes_no_folder_is_refused():
    assert "closed folder" in refusal_after("options['no_temp_dir'] = options.pop('_temp_dir')")


def print_refusal_without(name):
    import ray

    exec(f"del {name}", {"ray": ray})
    print_refusal("raise AssertionError('Ray was started')")


@pytest.mark.parametrize("name", ["_private.ray_constants.ENABLE_RAY_CLUSTER", "_raylet.AuthenticationTokenLoader"])
def test_a_ray_that_lacks_a_private_name_is_not_started(name):
    assert name.rpartition(".")[2] in refusal_after(f"ray.{name}", print_refusal_without)


def use_ray_twice_beside_other_listeners():
    import ray

    late_server = "import socket, time; time.sleep(0.5); s = socket.create_server(('', 0)); input()"
    with (
        socket.create_server(("0.0.0.0", 8080)) as proxy,
        subprocess.Popen([sys.executable, "-c", late_server], stdin=subprocess.PIPE) as child,
    ):
        os.environ["grpc_proxy"] = "http://127.0.0.1:8080"  # noqa: SIM112
        for _ in range(2):
            with ray_session():
                assert is_private() and ray.get(ray.remote(lambda: 7).remote(), timeout=60) == 7
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
        assert child.poll() is None
        child.kill()


def test_the_programs_own_listeners_and_proxy_are_left_out_of_it():
    assert run_isolated(use_ray_twice_beside_other_listeners) == ""


def look_without_being_root():
    import ray  # noqa: F401 (while its files can still be read)

    before = ray_checks.snapshot()
    with socket.create_server(("127.0.0.1", 6379)), subprocess.Popen(["cat"], stdin=subprocess.PIPE) as roots:
        os.setuid(65534)
        with pytest.raises(GymwireError, match="where it listens cannot be seen"):
            ray_checks.require_loopback(before, "127.0.0.1:6379")
        roots.stdin.close()
        ray_checks.require_loopback(before, "127.0.0.1:6379")
        with pytest.raises(GymwireError, match="not among the sockets"):
            ray_checks.require_loopback(before, "127.0.0.1:6380")


def test_what_cannot_be_seen_is_refused_unless_it_has_ended():
    run_isolated(look_without_being_root)


def use_ray():
    with ray_session():
        assert is_private()


def test_a_ray_with_tls_passes():
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1", "localhost")
    files = {
        "RAY_TLS_CA_CERT": authority.cert_pem,
        "RAY_TLS_SERVER_CERT": certificate.cert_chain_pems[0],
        "RAY_TLS_SERVER_KEY": certificate.private_key_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(name)
    run_isolated(use_ray, RAY_USE_TLS="1", **{name: os.path.abspath(name) for name in files})


def test_a_start_whose_raylet_dies_is_tried_again():
    def raylets(job):
        return [process for process in job.processes() if process.name() == "raylet"]

    with Command("run", "env.id=CartPole-v1", "algo.n_steps=8", "steps=64", "eval.episodes=0") as job:
        wait_until(lambda: raylets(job), interval_s=0.01)[0].kill()
        assert job.wait() == 0, job.output
        assert not job.processes()
