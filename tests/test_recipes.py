"""The manual's recipes, with their own code and commands, against Godot, Chromium and mosquitto."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import paho.mqtt.client as mqtt
import pytest
from support import ROOT, broker, free_port, is_listening, program, running, summary_of, wait_until

from gymwire.train.cli import run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]


def follow(title, ports=()):
    """Write a recipe's files, with other ports, and return its commands."""
    text = (ROOT / "docs/recipes.md").read_text("utf-8").partition(f"## {title}\n")[2].partition("\n## ")[0]
    text = re.sub(r"\b\d{4}\b", lambda number: str(dict(ports).get(int(number[0]), number[0])), text)
    commands = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "sh":
            commands += (shlex.split(line.removesuffix("&")) for line in block.splitlines())
        elif language != "text":
            file = Path(block.split()[1])
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(block, "utf-8")
    return commands


def gymwire(command):
    assert command[0] == "gymwire" and run(command[1], command[2:]) == 0
    return summary_of(command[-1].removeprefix("output="))


@pytest.fixture(autouse=True)
def workers_start_here(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())


def test_a_godot_game():
    shutil.copytree(ROOT / "tests/godot", "project")
    Path("game.x86_64").write_text(f'#!/bin/sh\nexec {program("godot3-server")} --path project "$@"\n')
    Path("game.x86_64").chmod(0o755)
    summary = gymwire(*follow("A Godot game"))
    # Random play scores about -9, and perfect play -2.
    assert summary["eval_mean_reward"] > -4.5 and not summary["faults"]
    assert subprocess.check_output([sys.executable, "act.py"], text=True) == "push=2\n"


def test_a_browser_game():
    page = free_port()
    serve, train = follow("A browser game", {8000: page, 8765: free_port()})
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync remote-debugging-port=0 user-data-dir=profile" + " no-sandbox" * (os.geteuid() == 0)
    browser = program("chromium-headless-shell", "chromium"), *(f"--{flag}" for flag in flags.split())
    with running(*serve):
        wait_until(lambda: is_listening(page))
        with running(*browser, f"http://localhost:{page}"):
            summary = gymwire(train)
    # Random play reaches the goal in one episode of five.
    assert summary["eval_mean_reward"] == 1


def test_a_device():
    state, has_ended = {"celsius": 15.0, "on": False}, threading.Event()

    def heat():
        while not has_ended.wait(0.01):
            state["celsius"] += 0.1 * ((31 if state["on"] else 14) - state["celsius"])
            device.publish("heater/observe", json.dumps({"observe_type": "heater.state", "celsius": state["celsius"]}))

    device = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    device.on_message = lambda _, __, message: state.update(json.loads(message.payload))
    with broker() as port:
        device.connect("127.0.0.1", port)
        device.subscribe("heater/action")
        device.loop_start()
        threading.Thread(target=heat, daemon=True).start()
        try:
            summary = gymwire(*follow("A device", {1883: port}))
        finally:
            has_ended.set()
            device.disconnect()
            device.loop_stop()
    print(summary)
    assert summary["eval_mean_reward"] > -7 and not state["on"]
