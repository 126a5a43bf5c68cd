import contextlib
import sys

import pytest
from support import running_simulator

from gymwire.envs.scrubbing import SECRETS
from gymwire.workers.hosts.session import ray_session


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    SECRETS.clear()
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def simulator():
    """`simulator("ledger", "--drop", 0.01)` starts the bundled simulator and returns its URL."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **how: stack.enter_context(running_simulator(*arguments, **how))


@pytest.fixture(scope="module")
def shared_ray():
    """One private Ray for all the jobs that a module runs in this process."""
    with ray_session():
        yield


def pytest_collection_modifyitems(items):
    """Files of slow tests start first, so that no process is left to finish one alone."""
    has_quick_tests = {item.path for item in items if not item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path in has_quick_tests)
