"""The text of `--help`."""

import json

from ..config.groups import options
from ..config.settings import Settings, fields_of

COMMANDS = {
    "train": """Train a policy, then evaluate it.

  gymwire train [key=value ...]         (or: python train/run.py)
  gymwire train resume=DIR_OR_URL       continue a run
  gymwire train --multirun seed=0,1,2   one run for each value, and a table of them
  gymwire train --cfg                   print the config and do nothing
  gymwire train --config-name NAME      start from conf/NAME.yaml""",
    "evaluate": """Score a saved policy.

  gymwire evaluate run=DIR_OR_URL [key=value ...]   (or: python train/evaluate.py)

  policy=last       last, best, or a checkpoint's step count or path
  output=null       a folder for summary.json and the video
  video=true        film one episode, if the env renders

The run's settings apply. Override those under env, eval, workers and ray, as in eval.episodes=100.""",
    "submit": """Train as a job on a Ray cluster. The current folder is sent with it.

  gymwire submit address=http://HEAD:8265 [key=value ...]   (or: python train/submit.py)

  detach=false      return at once, and leave the job running

All other arguments are those of `gymwire train`.""",
    "check": """Try an env and its config without training, and list every problem.

  gymwire check [key=value ...]   with the settings of `gymwire train`""",
    "play": """Drive a typed env by hand.

  gymwire play [key=value ...]   with the settings of `gymwire train`""",
}


def usage(command: str | None) -> str:
    if command is None:
        lines = [f"  {name:<10}{text.splitlines()[0]}" for name, text in COMMANDS.items()]
        return "\n".join(["Usage: gymwire COMMAND [key=value ...]\n", *lines, "\nEach command takes --help."])
    if command != "train":
        return COMMANDS[command]
    groups = [f"  {group}={' | '.join(options(group))}" for group in ("env", "algo", "experiment")]
    settings = [
        f"  {key + ('' if key in ('algo', 'env.id') else '=' + json.dumps(default).strip(chr(34))):<29}{description}"
        for key, default, description in fields_of(Settings)
    ]
    return "\n".join([COMMANDS[command], "\nConfig groups:", *groups, "\nSettings, with their defaults:", *settings])
