"""Programs in a network namespace of their own, where a test may open any port and change the kernel's settings."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
needs_namespaces = pytest.mark.skipif(
    bool(os.geteuid()) or not shutil.which("ip"), reason="needs root, for a network namespace, and iproute2"
)


def run_isolated(function, *arguments, **environment):
    """Call a test module's function in a new process that has only loopback. Returns all that it printed."""
    module = Path(function.__code__.co_filename)
    path = os.pathsep.join(map(str, (Path.cwd(), module.parent, ROOT / "tests")))
    result = subprocess.run(
        [*ISOLATED, sys.executable, "-c", f"import {module.stem}; {module.stem}.{function.__name__}(*{arguments!r})"],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout
