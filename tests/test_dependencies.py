"""Every package that is imported is declared, and those whose private names are used are held to a minor version."""

import ast
import functools
import importlib.metadata
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from support import ROOT

from gymwire.workers.internals.ray_internals import TESTED_VERSION

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCE_FOLDERS = list(PYPROJECT["tool"]["setuptools"]["package-dir"].values())
# These run in the peers' own virtual environment.
PEER_FILES = {ROOT / "benchmarks" / name for name in ("peer.py", "peer_vec_envs.py", "torchrl_peer.py", "workloads.py")}
SAMPLE_FACTORY_FILE = ROOT / "benchmarks/sample_factory_peer.py"


def requirements(lines):
    parsed = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {canonicalize_name(each.name): each.specifier for each in parsed}


EXTRAS = PYPROJECT["project"]["optional-dependencies"]
RUNTIME = requirements(PYPROJECT["project"]["dependencies"])
DEVELOPMENT = RUNTIME | requirements([line for extra in EXTRAS.values() for line in extra])
PEERS = requirements((ROOT / "benchmarks/peers.txt").read_text().splitlines())
SAMPLE_FACTORY = requirements((ROOT / "benchmarks/sample_factory.txt").read_text().splitlines())
CONSTRAINTS = requirements((ROOT / "constraints.txt").read_text().splitlines())
TESTED = {name: Version(pin.version) for name, (pin,) in CONSTRAINTS.items()}


def files_in(*folders):
    return {file for folder in folders for file in (ROOT / folder).rglob("*.py")}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, level=0):
                yield module
            case ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(value=module)]):
                yield module


@functools.cache
def distributions():
    return {"sbx": ["sbx-rl"], "sample_factory": ["sample-factory"]} | dict(importlib.metadata.packages_distributions())


def undeclared(files, declared, neighbours=()):
    """Pairs of a file and a package. `neighbours` are files that can be imported by their bare names."""
    known = {*sys.stdlib_module_names, "gymwire", "sdk", *(file.stem for file in neighbours)}
    return {
        (str(file), package)
        for file in files
        for package in {module.partition(".")[0] for module in imported_by(file)} - known
        if not declared.keys() & map(canonicalize_name, distributions().get(package, [package]))
    }


def test_the_source_imports_only_its_dependencies():
    assert not undeclared(files_in(*SOURCE_FOLDERS), RUNTIME | requirements([*EXTRAS["contrib"], *EXTRAS["mqtt"]]))


def test_the_tests_import_only_what_the_dev_extra_installs():
    assert not undeclared(files_in("tests"), DEVELOPMENT, files_in("tests"))


def test_the_benchmarks_import_only_what_their_environments_install():
    assert not undeclared(
        files_in("benchmarks") - PEER_FILES - {SAMPLE_FACTORY_FILE}, DEVELOPMENT, files_in("benchmarks")
    )
    assert not undeclared([SAMPLE_FACTORY_FILE], SAMPLE_FACTORY, PEER_FILES)
    assert not undeclared(PEER_FILES, PEERS, PEER_FILES)


def test_lazy_imports_and_packages_that_only_come_with_another_are_found():
    Path("lazy.py").write_text(
        "import importlib, yaml\nfrom . import sibling\n"
        "def later():\n    import requests.auth\n    from PIL import Image\n    importlib.import_module('absent.part')"
    )
    assert {package for _, package in undeclared([Path("lazy.py")], RUNTIME)} == {"requests", "PIL", "absent"}


def test_every_declared_package_has_a_tested_version_that_its_range_allows():
    assert not [name for name, allowed in DEVELOPMENT.items() if name != "gymwire" and TESTED[name] not in allowed]
    assert not [name for name in PEERS.keys() & TESTED.keys() if TESTED[name] not in PEERS[name]]


@pytest.mark.parametrize("name", ["ray", "stable-baselines3", "sb3-contrib"])
def test_only_the_tested_minor_version_is_allowed(name):
    major, minor = TESTED[name].release[:2]
    assert not list(DEVELOPMENT[name].filter([f"{major}.{minor - 1}.99", f"{major}.{minor + 1}.0"]))


def test_a_refused_ray_names_the_tested_version():
    assert Version(TESTED_VERSION).release == TESTED["ray"].release[:2]
