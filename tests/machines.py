"""The Compose file's services as processes, each on a machine made of namespaces. No machine has a route out."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import yaml
from support import ROOT, wait_until

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_bytes())["services"]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
ADDRESSES = {name: f"192.0.2.{n}" for n, name in enumerate(("laptop", "head", "node1", "node2", "tensorboard"), 1)}
UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


def s3_environment(url):
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "fake",
        "AWS_SECRET_ACCESS_KEY": "fake",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def can_make_machines():
    return (
        subprocess.run(f"{shlex.join(UNSHARE)} ip link add type veth", shell=True, capture_output=True).returncode == 0
    )


class Machine:
    """Has its own network, host name, processes, home and temporary files, and sees nothing in the folder `hidden`."""

    def __init__(self, name, hidden, folder, **environment):
        self.name, self._logs, self._started = name, folder, []
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": "/run/home",
            "TMPDIR": "/run",
            **environment,
        }
        hosts = folder / f"{name}.hosts"
        hosts.write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {host}\n" for host, ip in ADDRESSES.items()))
        # The shell is the machine's init. When its input closes, as it does if the tests die, every process goes.
        boot = f"""
            hostname {name}; ip link set lo up
            mount --bind {shlex.quote(str(hosts))} /etc/hosts
            for folder in /run /dev/shm {shlex.quote(str(hidden))}; do mount -t tmpfs none "$folder"; done
            mkdir /run/home; echo up; cat; exit
        """
        self._holder = subprocess.Popen([*UNSHARE, "bash", "-ec", boot], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid

    def start(self, *command, cwd="/run/home", **environment):
        log = self._logs / f"{self.name}-{len(self._started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [
                    "nsenter",
                    f"--target={self.pid}",
                    "-n",
                    "-m",
                    "-u",
                    "-p",
                    "env",
                    f"--chdir={cwd}",
                    *map(str, command),
                ],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                env={name: value for name, value in (self.environment | environment).items() if value is not None},
            )
        self._started.append(process)
        return Program(process, log)

    def run(self, *command, status=0, **how):
        return self.start(*command, **how).finish(status)

    def bytes_received(self):
        return int(re.search(r"eth0: *(\d+)", Path(f"/proc/{self.pid}/net/dev").read_text())[1])

    def close(self):
        self._holder.communicate(timeout=60)
        for process in self._started:
            process.wait(60)


class Program:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def finish(self, status=0):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(240)
        assert self.process.returncode == status, self.output
        return self.output

    def wait_for(self, pattern):
        wait_until(lambda: re.search(pattern, self.output) or self.process.poll() is not None, 200)
        assert re.search(pattern, self.output), self.output


class Cluster:
    """Only the laptop sees `project`, and all but the laptop see `volume`."""

    def __init__(self, folder, stack):
        self._folder, self._stack, self._health = folder, stack, []
        self.project, self.volume = folder / "project", folder / "volume"
        self.project.mkdir()
        self.volume.mkdir()
        self._dot_env = {"RAY_AUTH_TOKEN": os.urandom(32).hex(), **s3_environment("http://laptop:9000")}
        self.laptop = self._machine("laptop", self.volume, RAY_AUTH_MODE="token", **self._dot_env)
        # Without an address of its own, a bridge takes that of a cable, and changes it when that cable is pulled.
        self.laptop.run("ip", "link", "add", "switch", "up", "address", "02:00:00:00:00:01", "type", "bridge")
        self.laptop.run("ip", "address", "add", f"{ADDRESSES['laptop']}/24", "dev", "switch")

    def up(self, service, name=None, **environment):
        """What `docker compose up` does for one container."""
        spec, name = SERVICES[service], name or service
        image = {key: self._mounted(value) for key, value in re.findall(r"^ENV (\w+)=(.*)", DOCKERFILE, re.MULTILINE)}
        machine = self._machine(name, self.project, **image | spec.get("environment", {}) | self._dot_env | environment)
        cable = f"ip link add {name} up master switch type veth peer name eth0 netns {machine.pid}"
        subprocess.run(["nsenter", f"--target={self.laptop.pid}", "--net", *cable.split()], check=True)
        machine.run("sh", "-ec", f"ip address add {ADDRESSES[name]}/24 dev eth0; ip link set eth0 up")
        machine.run("sh", "-ec", "\n".join(re.findall(r"^RUN (.* ~/.*)", DOCKERFILE, re.MULTILINE)))
        assert "default" not in machine.run("ip", "route")
        self._health.append((machine, machine.start(*map(self._mounted, shlex.split(spec["command"]))), spec))
        return machine

    def wait_until_healthy(self):
        while self._health:
            machine, program, spec = self._health.pop()
            check = shlex.join(spec["healthcheck"]["test"][1:])
            probe = machine.start("timeout", 200, "sh", "-c", f"until {check} 2>/dev/null; do sleep 0.5; done").process
            wait_until(lambda: probe.poll() is not None or program.process.poll() is not None, 210)  # noqa: B023
            assert probe.returncode == 0, program.output

    def _mounted(self, text):
        return text.replace("/runs", str(self.volume))

    def _machine(self, name, hidden, **environment):
        return self._stack.enter_context(contextlib.closing(Machine(name, hidden, self._folder, **environment)))
