"""No secret is stored or printed, wherever the config has it, and text from the outside has no control codes."""

import base64
import contextlib
import io
import itertools
import json
import random
import re
import shlex
import shutil
import string
import sys
import threading
import zipfile
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml
from omegaconf import OmegaConf
from stable_baselines3 import PPO
from support import ROOT, rows_of, train
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from gymwire.envs import GymwireError
from gymwire.envs.errors import brief
from gymwire.envs.imports import locate
from gymwire.envs.redaction import redact
from gymwire.envs.scrubbing import SECRETS, holds_secret, printable
from gymwire.train import load_policy
from gymwire.train.cli import run
from gymwire.train.cli.arguments import read_arguments
from gymwire.train.config.job_config import JobConfig
from gymwire.train.config.overrides import parse

pytestmark = pytest.mark.slow

PARTS = """
from typing import ClassVar, Literal
import gymnasium, torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from gymwire.envs import Action, Env, Observe, WebSocketConnection

GIVEN = {}

class Count(Observe):
    observe_type: ClassVar[str] = "count"
    n: float

class Add(Action):
    action_type: ClassVar[str] = "add"
    amount: Literal[0, 1]

class Counter(Env):
    REGISTER_OBSERVES, REGISTER_ACTIONS, connection_class = [Count], [Add], WebSocketConnection
    def __init__(self, connection_info=None, **unused):
        super().__init__(connection_info)

class Login(gymnasium.Wrapper):
    def __init__(self, env, **given):
        super().__init__(env)
        GIVEN["wrapper"] = given

class Network(FlattenExtractor):
    def __init__(self, space, **given):
        super().__init__(space)
        GIVEN["network"] = given

class Client:
    __slots__ = ("header",)
    def __init__(self, api_key):
        self.header = f"Bearer {api_key}"

class Optimizer(torch.optim.SGD):
    def __init__(self, parameters, lr, token):
        super().__init__(parameters, lr)
        self.param_groups[0]["token"] = token

def schedule(password):
    return lambda progress: 0.2 if password else 0.1

class Reporter(BaseCallback):
    def __init__(self, api_key=None, note="", fail=False):
        super().__init__()
        self.text, self.fail = f"{api_key} {note}", fail
    def _on_step(self):
        if self.fail:
            raise RuntimeError(f"refused {self.text}")
        self.logger.record("reporter/text", self.text + self.locals["infos"][0].get("said", ""))
        return True
"""
TINY = ("env.replicas=1", "algo.n_steps=16", "algo.batch_size=16", "algo.n_epochs=1", "steps=32", "eval.episodes=1")
NETWORK = "algo.policy_kwargs.features_extractor_kwargs"
CODES = "\x1b[2J\x1b]0;title\x07\x9b1m\r\x08\u202e"
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@pytest.fixture(autouse=True)
def parts():
    Path("parts.py").write_text(PARTS)


@contextlib.contextmanager
def server(last_words, said=""):
    """Yields the address of a server that hangs up on each connection after three episodes."""

    def talk(socket):
        with contextlib.suppress(ConnectionClosed):
            for at, _ in enumerate(itertools.islice(socket, 14)):
                frame = {"observe_type": "count", "n": at, "reward": 1, "terminated": at % 4 == 3}
                socket.send(json.dumps(frame | {"info": {"said": said}}))
            socket.close(1008, last_words(socket.request))

    with serve(talk, "127.0.0.1", 0) as serving:
        threading.Thread(target=serving.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{serving.socket.getsockname()[1]}"


def contents(name, data):
    """A file's bytes, and those of each archive member and base64 pickle in it."""
    yield name, data
    for encoded in re.findall(rb'":serialized:": "([^"]*)"', data):
        yield f"{name} (a pickle)", base64.b64decode(encoded)
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for member in archive.namelist():
                yield from contents(f"{name}/{member}", archive.read(member))


def places_with(text, *folders):
    files = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    assert files
    wanted = text.encode() if isinstance(text, str) else text
    return [name for file in files for name, data in contents(str(file), file.read_bytes()) if wanted in data]


def config_for(*words):
    return read_arguments(list(words)).configs()[0]


def test_a_secret_at_every_kind_of_place_is_in_no_file_archive_or_output(monkeypatch, capfd):
    variables = {"NET": "hunter-net", "NOTE": "hunter-note", "WRAP": "hunter-wrap", "LR": "0.00125", "WIDTH": "100000"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Path("sim.py").write_text("import sys, time; print(*sys.argv, sys.argv); time.sleep(99)")
    with server(lambda request: f"expired: {request.path} {request.headers['X-Key']}") as address:
        literals = [
            f"env.connection.url=ws://me:hunter%2Flogin@{address}/?key=hunter-query",
            "env.connection.headers.X-Key=hunter-header",
            "env.launch=python sim.py --password=hunter'-quoted' --token -hunter-dash",
            "env.kwargs.token=hunter-kwarg",
            "env.kwargs.source=hunter-source",
            "env.kwargs.fallback_token=${oc.env:UNSET,hunter-default}",
            "env.wrappers.0.password=hunter-wrapper",
        ]
        only_for_training = [
            "callbacks.0.api_key=hunter-callback",
            f"{NETWORK}.secret=hunter-network",
            f"{NETWORK}.password=987654321",
            f"{NETWORK}.client.api_key=hunter-object",
            "algo.policy_kwargs.optimizer_kwargs.token=hunter-optimizer",
            "algo.clip_range.password=hunter-closure",
        ]
        overrides = [
            "env.id=parts:Counter",
            "env.kwargs.api_key=${env.kwargs.source}",
            "env.wrappers=[{_target_:parts.Login,user:'${oc.env:WRAP}',width:'${oc.env:WIDTH}'}]",
            "callbacks=[{_target_:parts.Reporter,note:'${oc.env:NOTE}'}]",
            "algo.learning_rate=${oc.env:LR}",
            "algo.clip_range._target_=parts.schedule",
            "algo.policy_kwargs={features_extractor_class:parts.Network,optimizer_class:parts.Optimizer}",
            f"{NETWORK}.client._target_=parts.Client",
            f"{NETWORK}.licence=${{oc.env:NET}}",
            f"{NETWORK}.width=${{oc.env:WIDTH}}",
            f"{NETWORK}.copied=${{env.kwargs.token}}",
            f"{NETWORK}.copied_variable=for ${{callbacks.0.note}}",
            "algo.verbose=1",
            *TINY,
            *literals,
            *only_for_training,
        ]
        assert train(*overrides, f"storage=file://{Path.cwd()}/mirror")["faults"]["dropped"]
        given = locate("parts:GIVEN")
        assert (given["network"]["secret"], given["wrapper"]["password"]) == ("hunter-network", "hunter-wrapper")
        assert run("train", [*overrides, "--cfg"]) == 0
        assert run("train", [*overrides, "workers.count=0", "output=failed", "callbacks.0.fail=true"]) == 1

        SECRETS.clear()
        with pytest.raises(GymwireError, match="Give them again") as refusal:
            train("resume=run")
        asked = re.findall(r"(\S+)=\.\.\.", str(refusal.value))
        assert set(asked) == {word.partition("=")[0] for word in literals + only_for_training}
        assert train("resume=run", "steps=48", *literals, *only_for_training)["steps"] == 48

        SECRETS.clear()
        for name in ("NOTE", "LR"):
            monkeypatch.delenv(name)
        assert run("evaluate", ["run=run", "output=scored", *literals, only_for_training[2]]) == 0
        network = given["network"]
        assert (network["licence"], network["secret"], network["password"]) == ("hunter-net", "<redacted>", 987654321)

    output = "".join(capfd.readouterr())
    assert "expired" in output and "RuntimeError: refused <redacted> <redacted>" in output
    assert "<redacted>" in Path("run/simulators/worker-0.log").read_text()
    assert rows_of("run/progress.csv")[0]["reporter/text"] == "<redacted> <redacted>"
    assert places_with("parts", "run/policy").count("run/policy/model.zip/data (a pickle)"), "pickles are searched"
    assert "hunter" not in output and "987654321" not in output
    for secret in ("hunter", "987654321", (987654321).to_bytes(4, "little")):
        assert places_with(secret, "run", "mirror", "failed", "scored") == []

    for name in ("NET", "WRAP", "WIDTH"):
        monkeypatch.delenv(name)
    for file in ("run/policy/model.zip", *Path("run/checkpoints").iterdir()):
        assert PPO.load(file).learning_rate == 0.00125
    with pytest.raises(GymwireError, match=r'secrets={"env.wrappers.0.user": ..., "env.wrappers.0.password": ...}'):
        load_policy("run")
    with pytest.raises(GymwireError, match=r"Did you mean env\.wrappers\.0\.password"):
        load_policy("run", secrets={"env.wrappers.0.pasword": "typed"})
    monkeypatch.setenv("WRAP", "again")
    monkeypatch.setenv("NOTE", "noted")
    load_policy("run", secrets={"env.wrappers.0.password": "typed"}, trusted=True)
    assert given["wrapper"] == {"user": "again", "width": "100000", "password": "typed"}
    network = given["network"]
    assert (network["licence"], network["width"], network["copied_variable"]) == ("<redacted>", "100000", "for noted")


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("url=ws://me:hunter/2@h:1/x", "ws://me:<redacted>@h:1/x"),
        ("url=ws://me:hunter?2#3@4:5 6@h/?a=b", "ws://me:<redacted>@h/?a=<redacted>"),
        ("url=ws://me:12/hunter@h", "ws://me:<redacted>@h"),
        ("url=ws://me:123/hunter/@h", "ws://me:<redacted>@h"),
        ("url=mqtt://hunter@h", "mqtt://<redacted>@h"),
        ("""options='{"token": "hunter", "level": "a"}'""", '{"token": "<redacted>", "level": "a"}'),
        ("run=sim -H 'Authorization:Bearer hunter' -v", "sim -H 'Authorization:<redacted>' -v"),
        *((f"{name}=hunter", "<redacted>") for name in ("db_pass", "basicAuth", "pwd", "jwt")),
        ("licence_key=hunter-0123456789", "<redacted>"),
        ("observation_key=the_left_wrist_camera", "the_left_wrist_camera"),
        ("low_pass=0.5", 0.5),
        ("bypass=north", "north"),
        ("url=ws://${oc.env:H,h}:${oc.env:P,1}/a@b", "ws://${oc.env:H,h}:${oc.env:P,1}/a@b"),
        ("url=ws://me:${oc.env:P,hunter}@h?key=hunter", "ws://me:${oc.env:P,'<redacted>'}@h?key=<redacted>"),
        ("peer=${oc.env:U,'ws://me:hunter@h'}", "${oc.env:U,'ws://me:<redacted>@h'}"),
        ("peer=${oc.env:MY_TOKEN,hunter}", "${oc.env:MY_TOKEN,'<redacted>'}"),
        ("token=${oc.env:A,${oc.env:B,hunter}}", "${oc.env:A,${oc.env:B,'<redacted>'}}"),
        ("token=${oc.env:A,null}", "${oc.env:A,null}"),
        ("token=hunter-${seed}", "<redacted>"),
        ("auth=Bearer ${oc.env:HOME}", "Bearer ${oc.env:HOME}"),
        ("run=sim --password=hunter'2 3' -v", "sim --password=<redacted> -v"),
        ("run=sim '--password=hunter 2' -v", "sim '--password=<redacted>' -v"),
        ("run=sim --token -hunter --use-token --level 1", "sim --token <redacted> --use-token --level 1"),
        ("run=sim -H 'Authorization: Bearer hunter' -v", "sim -H 'Authorization: <redacted>' -v"),
        ("run=[sim,--token,-hunter,'TOKEN=hunter 2']", ["sim", "--token", "<redacted>", "TOKEN=<redacted>"]),
        ("url=ws://[::1]:80/a@b", "ws://[::1]:80/a@b"),
        ("max_tokens=4096", 4096),
        ("secret_number=1234", 1234),
        ("reward_per_token=0.25", 0.25),
        ("key=pixels", "pixels"),
        ("use_auth=true", True),
    ],
)
def test_the_rule_is_the_same_in_every_section(written, stored):
    name = written.partition("=")[0]
    for section in ("env.kwargs", "env.wrappers.0", "callbacks.0", "algo.policy_kwargs"):
        config = config_for("env.wrappers=[{_target_:a.B}]", "callbacks=[{_target_:a.B}]", f"{section}.{written}")
        value = yaml.safe_load(config.stored())
        for step in section.split("."):
            value = value[int(step) if step.isdigit() else step]
        assert value[name] == stored
        OmegaConf.create(config.stored())


def test_random_secrets_are_hidden_in_every_position_and_every_way_of_repeating_them():
    rng = random.Random(0)
    for _ in range(150):
        pieces = ["".join(rng.choices("QXZJ", k=5)) for _ in range(rng.choice([2, 3, 30]))]
        secret = "".join(piece + rng.choice(string.punctuation.replace("$", " é")) for piece in pieces) + "K"
        setting = rng.choice(
            [
                {"password": secret},
                {"headers": {"X-Key": secret}},
                {"url": f"ws://me:{secret}@host:1/path"},
                {"url": f"ws://host/?key={quote(secret, safe='')}"},
                {"command": f"sim --token {shlex.quote(secret)} -v"},
                {"command": f"sim --api-key={shlex.quote(secret)} -v"},
                {"command": f"sim --url 'ws://host/?key={quote(secret, safe='')}' -v"},
                {"command": ["sim", "--token", secret]},
            ]
        )
        SECRETS.clear()
        config = JobConfig(OmegaConf.create({"env": {"id": "a:B", "kwargs": setting}, "algo": {}}))
        assert holds_secret(f"a {secret} b") and not holds_secret("sim host"), setting
        at = rng.randrange(1, len(secret))
        coloured = secret[:at] + rng.choice(["\x1b[0m", "\x08", "\r", "\u202e"]) + secret[at:]
        repeats = (secret, repr(secret), json.dumps(secret), quote(secret, safe=""), coloured, repr(coloured))
        cut = brief("-" * rng.randrange(55) + secret + "-" * rng.randrange(120))
        for text in (config.stored(), str(redact(setting)), *map(printable, (*repeats, cut))):
            assert not any(piece in text for piece in pieces), (setting, text)


def test_ordinary_variables_stay_readable(monkeypatch):
    values = {
        "OUT": "some/folder",
        "ID": "parts:Counter",
        "STEPS": "1000000",
        "LR": "lin_3e-4",
        "DATA": str(Path.cwd()),
    }
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    keys = ("output", "env.id", "steps", "algo.learning_rate", "algo.data")
    config = config_for(*(f"{key}=${{oc.env:{name}}}" for key, name in zip(keys, values, strict=True)))
    assert printable(text := " ".join(values.values())) == text
    assert config.standalone("algo")["learning_rate"] == "lin_3e-4"


@pytest.mark.parametrize(
    "words",
    [
        ["callbacks={api_key:" + "hunter" * 40 + "}"],
        ["steps=${oc.env:T}"],
        ["env.id=CartPole-v1", "algo.gamma=${oc.env:T}"],
        ["env.connection.url=ws://me:hunter/hunter@h"],
        ["env.kwargs.password=a${hunter"],
        ["env.launch=sim --password=hunter'hunter"],
        ["ws://me:hunter@h"],
        ["resume=ftp://me:hunter/hunter@127.0.0.1:1/run"],
    ],
)
def test_an_error_does_not_repeat_a_secret(words, monkeypatch, capfd):
    monkeypatch.setenv("T", "hunter" * 40)
    assert run("train", ["workers.count=0", *words]) == 1
    assert "unte" not in "".join(capfd.readouterr())


def test_a_sweep_over_secrets_shows_none(capfd):
    sweep = r"env.wrappers.0.password=hunter\ one,'hunter\'s'"
    words = ["-m", "workers.count=0", "env.id=CartPole-v1", "env.wrappers=[{_target_:parts.Login}]", sweep, *TINY]
    assert run("train", words) == 0
    output = "".join(capfd.readouterr())
    assert "password=<redacted>" in output and "hunter" not in output
    assert places_with("hunter", "runs") == []


def test_only_filling_in_a_secret_is_no_change(monkeypatch):
    monkeypatch.setenv("T", "new")
    stored = config_for("algo.token=old", "algo.peer=ws://me:old@here").stored()

    def changed(*words):
        return JobConfig.from_stored(stored, list(map(parse, words))).changed

    assert changed("algo.token=${oc.env:T}", "algo.peer=ws://me:new@here") == []
    assert changed("algo.token=new", "algo.peer=ws://me:new@there") == ["algo.peer"]


def test_a_run_that_was_stored_with_literal_secrets_needs_none_given():
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", "run")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    config["callbacks"] = [{"_target_": "parts.Reporter", "api_key": "hunter2"}]
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    assert run("evaluate", ["run=run", "eval.episodes=1"]) == 0
    assert train("resume=run", "steps=512", "eval.episodes=1")["steps"] == 512
    assert places_with("hunter2", "run") == []


def test_control_codes_from_the_outside_arrive_as_visible_text(monkeypatch, capfd):
    text = f"{CODES} 你好\thun\x1b[0mter2"
    Path("sim.py").write_text(f"import time; print({text!r}, flush=True); time.sleep(99)")
    with server(lambda _: text, said=text) as address:
        job = ["env.id=parts:Counter", f"env.connection.url=ws://{address}", "env.kwargs.token=hunter2", *TINY]
        train(*job, f"env.launch={sys.executable} sim.py", "callbacks=[{_target_:parts.Reporter}]", "algo.verbose=1")
        monkeypatch.setattr(sys, "stdin", io.StringIO("1\n" * 20))
        assert run("play", job) == 1
    output = "".join(capfd.readouterr())
    files = [
        Path("run", name).read_bytes().decode() for name in ("faults.csv", "progress.csv", "simulators/worker-0.log")
    ]
    for shown in (output, *files):
        assert r"\x1b[2J\x1b]0;title\x07\x9b1m\r\x08\u202e" + " 你好\t<redacted>" in shown
        assert not CONTROL.search(shown)


def test_the_console_shows_control_codes_as_text(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"hello\nsay {CODES.replace(chr(13), '')}\nagain\n"))
    assert run("play", ["env.id=gymwire.envs.console:ConsoleEnv"]) == 0
    output = capsys.readouterr().out
    assert r"say \x1b[2J" in output and not CONTROL.search(output)
