"""Configs are composed as documented, and a wrong one is refused, by name, before anything starts."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from stable_baselines3 import PPO
from support import ROOT, train
from toys import Spy, spy

from gymwire.envs import GymwireError
from gymwire.train.cli import run
from gymwire.train.cli import train as command
from gymwire.train.cli.arguments import read_arguments
from gymwire.train.cli.display import say


def settings_for(*words):
    return read_arguments(list(words)).configs()[0].settings


def write_conf(name, text):
    Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
    Path("conf", name).write_text(text)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("step=5", "no setting step. Did you mean steps?"),
        ("worker.count=1", "Did you mean workers.count?"),
        ("replicas=4", "Did you mean env.replicas?"),
        ("env.replica=4", "Did you mean env.replicas?"),
        ("env.url=ws://h", "Did you mean env.connection.url?"),
        ("env=conf/env/crane.yaml", "Did you mean crane?"),
        ("algo.lr=0.1", "Did you mean algo.learning_rate?"),
        ("resum=x", "Did you mean resume?"),
        ("steps=many", "steps cannot be 'many': it should be a valid integer"),
        ("steps=1.5", "steps cannot be 1.5"),
        ("steps=0", "steps cannot be 0"),
        ("steps", "key=value"),
        ("--steps=4", "key=value"),
        ("seed=1,2", "--multirun"),
        ("env=cartpole", "Did you mean cartpole_ws?"),
        ("env.id=CartPol-v1", "env.id: Gymnasium has no env 'CartPol-v1'. Did you mean CartPole-v1?"),
        ("env.id=missing.py:Mine", "env.id: There is no file"),
        ("env.id=toy_envs:Dise", "Did you mean Dice?"),
        ("env.id=toy_envs:Dice env.kwargs.playd=box", "env.kwargs.playd. Did you mean played?"),
        ("env.kwargs.size=(3,4)", "env.kwargs.size=[3,4]"),
        ("env.id=CartPole-v1 env.blocking=true env.connection.port=1", "as env.kwargs.<name>"),
        ("env.connection.port=1", "env.connection.port would be ignored beside env.connection.url"),
        ("env.launch=null", "env.connection.url=ws://"),
        ("env.launch=no-such-program", "env.launch cannot start 'no-such-program'"),
        ("env.launch_per=replicas", "'worker' or 'replica'"),
        ("workers.count=9", "workers.count=9 is more than env.replicas=8. Use workers.count=8"),
        ("workers.count=-1", "workers.count cannot be -1"),
        ("workers.cpus=10000", "lower workers.cpus"),
        ("workers.resources.arm=1", "Set ray.address"),
        ("algo=PPO", "Did you mean ppo?"),
        ("algo=toy_envs:Dice", "not a Stable-Baselines3 algorithm"),
        ("algo.lerning_rate=1e-3", "Did you mean algo.learning_rate?"),
        ("algo.n_steps=lots", "algo.n_steps cannot be 'lots'"),
        ("algo.n_steps=0", "algo.n_steps cannot be 0"),
        ("algo.gamma=1.5", "from 0 to 1"),
        ("algo.learning_rate=lin_fast", "algo.learning_rate cannot be 'lin_fast'"),
        ("algo.seed=3", "Set seed."),
        ("algo.use_sde=true", "continuous actions"),
        ("algo.policy=MlpPolcy", "Did you mean MlpPolicy?"),
        ("algo.policy_kwargs.net_ach=[8]", "Did you mean algo.policy_kwargs.net_arch?"),
        ("algo.policy_kwargs.activation_fn=ReLu", "Did you mean ReLU?"),
        ("algo=sac", "SAC cannot output actions in Discrete(2). These can: algo=ppo, algo=a2c, algo=dqn."),
        ("algo=dqn env.id=Pendulum-v1", "algo=ppo, algo=a2c, algo=sac, algo=td3, algo=ddpg."),
        ("algo=sb3_contrib:TQC", "TQC cannot output actions"),
        ("experiment=ppo_cartpol", "Did you mean ppo_cartpole?"),
        ("device=gpu", "device cannot be 'gpu'"),
        ("device=cuda:99", "device=cuda:99 is not available"),
        ("callbacks=[{_target_:toys.Spi}]", "Did you mean Spy?"),
        ("callbacks=[{_target_:toys.Spy,stop:1}]", "unexpected keyword argument 'stop'"),
        ("output=${oc.env:NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE"),
        ("resume=nowhere", "nowhere is not a run folder"),
    ],
)
def test_a_wrong_config_is_refused_before_anything_starts(overrides, expected, tmp_path):
    with pytest.raises(GymwireError) as refusal:
        command.main(overrides.split())
    assert expected in str(refusal.value)
    assert not list(tmp_path.iterdir()), "workers start only once there is a run folder"


def test_values_are_read_as_people_type_them():
    settings = settings_for(
        "steps=1e6", "+env.kwargs.a=1", "env.kwargs.b=[1,2]", "++algo.n_steps=64", "env.connection.url=ws://h/p?a=b&c=d",
        "output=模型/run (1)", "env.kwargs.c=${seed}", "seed=7", "~algo.gamma",
    )  # fmt: skip
    assert (settings.steps, settings.output) == (1_000_000, "模型/run (1)")
    assert (settings.env.kwargs, settings.env.connection) == (
        {"a": 1, "b": [1, 2], "c": 7},
        {"url": "ws://h/p?a=b&c=d"},
    )
    assert settings.algo["n_steps"] == 64 and "gamma" not in settings.algo


def test_nothing_of_the_default_env_leaks_into_another_env_or_algorithm():
    assert settings_for() == settings_for("env=cartpole_ws", "algo=ppo")
    assert settings_for().algo["n_steps"] == 32
    other = settings_for("env.id=CartPole-v1")
    assert (other.env.launch, other.env.connection, other.algo) == (None, {}, {"_target_": "stable_baselines3.PPO"})
    assert settings_for("experiment=sac_pendulum").env.launch is None
    assert settings_for("algo=dqn").algo == {"_target_": "stable_baselines3.DQN"}
    assert settings_for("algo=dqn").env == settings_for().env


@pytest.mark.parametrize("save", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_the_users_yaml_is_found_and_wins(tmp_path, save):
    files = {
        "env/mine.yaml": "id: toy_envs:Dice\nreplicas: 3\n",
        "algo/dqn.yaml": "_target_: stable_baselines3.DQN\ngamma: 0.5\n",
        "experiment/quick.yaml": "# @package _global_\ndefaults:\n  - override /env: mine\nsteps: 1e3\n",
    }
    for name, text in files.items():
        (tmp_path / "conf" / name).parent.mkdir(parents=True)
        (tmp_path / "conf" / name).write_bytes(save(text))
    settings = settings_for("experiment=quick", "algo=dqn")
    assert (settings.env.id, settings.env.launch, settings.steps, settings.algo["gamma"]) == (
        "toy_envs:Dice",
        None,
        1000,
        0.5,
    )
    (tmp_path / "conf/config.yaml").write_bytes(save("seed: 5\nalgo:\n  n_steps: 8\n"))
    assert (settings_for().seed, settings_for().algo["n_steps"], settings_for("env=mine").env.replicas) == (5, 8, 3)


def test_an_algo_file_without_a_target_means_the_built_in_of_its_name():
    write_conf("algo/sac.yaml", "gamma: 0.5")
    write_conf("algo/fast.yaml", "gamma: 0.5")
    assert settings_for("algo=sac").algo == {"_target_": "stable_baselines3.SAC", "gamma": 0.5}
    assert settings_for("experiment=sac_pendulum").algo["_target_"] == "stable_baselines3.SAC"
    with pytest.raises(GymwireError, match="names no algorithm"):
        settings_for("algo=fast")


def test_the_env_on_the_command_line_is_not_mixed_with_a_files():
    assert settings_for("env=crane", "experiment=ppo_cartpole").env == settings_for("env=crane").env
    assert settings_for("env=cartpole_ws", "experiment=ppo_cartpole").env == settings_for().env
    other = settings_for("experiment=ppo_helpdesk", "env.id=toy_envs:Dice").env
    assert (other.launch, other.connection) == (None, {})
    assert settings_for("experiment=ppo_helpdesk", "env=helpdesk", "env.id=mine:Subclass").env.launch
    write_conf("config.yaml", "defaults:\n  - env: crane")
    assert settings_for("env.id=toy_envs:Dice").env.connection == {}


def test_presets_work_over_a_config_without_defaults():
    write_conf("config.yaml", "seed: 5")
    settings = settings_for("experiment=ppo_cartpole")
    assert (settings.seed, settings.env.id, settings.algo["n_steps"]) == (5, "CartPole-v1", 32)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("steps: 5", "first line of conf/experiment/mine.yaml"),
        ("# Mine\n# @package _global_\ndefaults:\n  - override /algo: sac", "first line"),
        ("# @package _global_\noutput: ab${cd", "full_key: output"),
    ],
)
def test_a_broken_experiment_file_is_explained(text, expected):
    write_conf("experiment/mine.yaml", text)
    with pytest.raises(GymwireError, match=expected):
        settings_for("experiment=mine")


@pytest.mark.parametrize("name", ["check", "play", "submit"])
def test_only_train_takes_cfg(name, capsys):
    assert run(name, ["--cfg", "steps=0", *["address=http://127.0.0.1:1"] * (name == "submit")]) == 1
    assert "Only train takes --cfg" in capsys.readouterr().err


def test_a_variable_that_is_set_only_on_the_cluster_passes_validation():
    assert read_arguments(["env.replicas=${oc.env:ONLY_THERE}"]).configs(lenient=True)


@pytest.mark.parametrize(
    "override",
    [
        "env.connection.url=ws://h/${oc.env:T}",
        "env.connection.url=ws://${oc.env:T}@h",
        "env.launch=sim --token ${oc.env:T} --level easy",
        "env.connection.command=sim --token ${oc.env:T} --level easy",
        "env.launch=sim --verbose --token hunter2 --level easy",
        "env.launch=env SIM_API_KEY=hunter2 sim --level=easy",
        "env.connection.command=sim --db-password='hunter2' --no-token --level easy",
        "env.connection.command=[sim,--password,hunter2,--level,easy]",
        "env.connection.command=[sim,'--authToken=hunter2']",
        "env.launch=sh -c 'PGPASSWORD=hunter2; sim'",
        'env.launch=sh -c "sim --apiKey hunter2"',
        "env.kwargs.login=${oc.env:T}",
        "env.connection.url=ws://hunter2@h",
        "env.connection.url=h:80/x?token=hunter2",
        "env.connection.api-key=hunter2",
        "env.connection.access_key=hunter2",
        "env.connection.extra_headers.Cookie=hunter2",
        "env.kwargs.api_key=hunter2",
        "env.kwargs.password=hunter2",
    ],
)
def test_a_secret_is_neither_stored_nor_printed(override, monkeypatch, capsys):
    monkeypatch.setenv("T", "hunter2")
    stored = read_arguments([override]).configs()[0].stored()
    assert "hunter2" not in stored and ("${oc.env:T}" in stored) == ("${" in override)
    say("hunter2 easy")
    assert capsys.readouterr().out == "<redacted> easy\n"


def test_ordinary_values_are_hidden_only_where_they_might_be_secrets(monkeypatch, capsys):
    for name, value in {"H": "simbox", "P": "8765", "U": "ws://other/v1"}.items():
        monkeypatch.setenv(name, value)
    overrides = [
        "env.connection.url=ws://h/?game=cartpole&player=%index%&hunter2",
        "env.connection.headers.Game=cartpole",
        "env.kwargs.peer=ws://${oc.env:H}:${oc.env:P}",
        "env.kwargs.other=${oc.env:U}",
        "env.kwargs.secret_number=1234",
        "env.kwargs.pad_token=blank",
        "env.kwargs.options=--token-file blank --max-tokens 1234 --no-token blank --use-token true",
    ]
    stored = read_arguments(overrides).configs()[0].stored()
    for text in ("?game=<redacted>&player=%index%&<redacted>", "Game: <redacted>", "simulator cartpole", "1234"):
        assert text in " ".join(stored.split())
    say(ordinary := "cartpole_1 %index% simbox:8765 ws://other/v1 1234 blank true")
    assert capsys.readouterr().out == f"{ordinary}\n"


def test_schedules_and_policy_kwargs_come_from_plain_values():
    schedule = "{_target_:stable_baselines3.common.utils.LinearSchedule,start:0.3,end:0.1,end_fraction:0.5}"
    network = "algo.policy_kwargs={net_arch:{pi:[7],vf:[5]},activation_fn:torch.nn.ELU,optimizer_class:SGD}"
    summary = train(
        "env.id=toy_envs:Dice",
        "steps=64",
        "algo.n_steps=8",
        "algo.learning_rate=lin_1e-2",
        f"algo.clip_range={schedule}",
        network,
        spy(),
    )
    model = Spy.last.model
    assert (model.lr_schedule(0.5), model.clip_range(0.75)) == pytest.approx((5e-3, 0.2))
    assert [type(layer) for layer in model.policy.mlp_extractor.policy_net] == [torch.nn.Linear, torch.nn.ELU]
    assert summary["updates"].startswith("SB3's own (the optimiser")


def test_an_existing_folder_is_never_overwritten(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").write_text("mine")
    with pytest.raises(GymwireError, match="never overwritten"):
        train()
    assert [file.name for file in (tmp_path / "run").iterdir()] == ["notes.txt"]


def test_help_and_the_envs_package_import_nothing_heavy():
    script = (
        "import sys, gymwire.envs, gymwire.workers.worker\n"
        "from gymwire.train.cli.usage import usage\n"
        "assert 'env.replicas=8' in usage('train')\n"
        "assert not {'torch', 'ray', 'hydra'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "resume=" in subprocess.check_output([sys.executable, ROOT / "train/run.py", "--help"], text=True)


@pytest.mark.slow
def test_without_sb3_contrib_the_core_trains_and_the_rest_says_what_to_install():
    code = (
        "import sys; sys.modules['sb3_contrib'] = None\n"
        "from gymwire.train.cli import run\n"
        "assert run('train', ['env.id=CartPole-v1', 'workers.count=0', 'algo.n_steps=8', 'steps=8']) == 0\n"
        "assert run('train', ['env.id=Pendulum-v1', 'algo=tqc']) == run('train', ['env=tictactoe']) == 1"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    advice = "comes with sb3-contrib, which is not installed: run pip install 'sb3-contrib==2.9.*'."
    assert done.stderr.splitlines() == [f"Error: TQC {advice}", f"Error: MaskablePPO {advice}"]


class Annotated(PPO):
    def __init__(self, *arguments, bonus: Unimported | None = None, **keywords):  # noqa: F821
        super().__init__(*arguments, **keywords)


def test_an_algorithms_annotations_may_name_what_only_a_type_checker_imports():
    overrides = ("env.id=CartPole-v1", "algo.bonus=2", "algo.n_steps=8", "steps=64", "eval.episodes=0")
    assert train(f"algo={__name__}:Annotated", *overrides)["steps"] == 64
