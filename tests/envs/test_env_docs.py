"""The code in the pages about environments runs."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from peers import Canned, tcp_server
from support import ROOT, summary_of

from gymwire.envs import make
from gymwire.envs.spaces.schema import Schema


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def defined_in(page):
    names = {"__name__": __name__}
    exec("\n".join(blocks(page, "python")), names)
    return names


@pytest.mark.slow
def test_the_tutorial_leads_from_an_empty_folder_to_a_policy_that_heats_a_cold_room():
    for block in blocks("tutorial.md", "python|yaml"):
        file = Path(block.partition("\n")[0].removeprefix("# "))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(block, "utf-8")
    checked, _, used = (
        subprocess.check_output([Path(sys.executable).with_name(program), *arguments], text=True)
        for program, *arguments in map(shlex.split, blocks("tutorial.md", "sh"))
    )
    cold, warm = map(float, re.findall(r"power=(\S+)", used))
    assert "No problems found." in checked
    assert summary_of("runs/first")["faults"] == {}
    assert cold > 0.7 and warm < 0.2


def test_the_example_messages_have_spaces_and_load_no_model():
    names = defined_in("messages.md")
    schema = Schema({"scene": names["Scene"], "ticket": names["Ticket"]}, {"move": names["Move"]})
    assert not schema.unobservable + schema.unplayable
    assert set(schema.spaces()[0]) == {"vector", "Scene/camera", "Scene/microphone"}
    assert names["model"].cache_info().misses == 0


def test_the_example_of_another_protocol_speaks_it():
    def talk(requests, send):
        send('"welcome"')
        for request in map(json.loads, requests):
            state = {"x": 1, "x_dot": 2, "theta": 3, "theta_dot": 4}
            send(json.dumps({"state": state, "fell": request["cmd"] == "right"}))

    with tcp_server(talk) as port, make(defined_in("connections.md")["LegacyCartPole"], {"port": port}) as env:
        assert env.reset()[0].tolist() == [1, 2, 3, 4]
        assert [env.step(action)[1:3] for action in (0, 1)] == [(1, False), (1, True)]


def test_the_example_of_legal_moves_masks_them():
    frames = {"frames": [{"observe_type": "nim.piles", "stones": [1, 0, 2]}]}
    env = make(type("Nim", (defined_in("legal-moves.md")["Nim"],), {"connection_class": Canned}), frames)
    env.reset()
    assert env.action_masks().nonzero()[0].tolist() == [0, 6, 7]
