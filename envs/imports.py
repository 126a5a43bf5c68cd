"""Finding what a config, or a user's code, names."""

import contextlib
import contextvars
import dis
import hashlib
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Protocol

from .adapters.old_gym import gym_importable
from .errors import GymwireError, suggest
from .signatures import signature


class NotFound(GymwireError):
    """The module, file or name does not exist, as opposed to failing while it loads."""


class Guard(Protocol):
    """The judge of what a config that nobody vouches for may name. Either method raises to refuse."""

    def check_source(self, source: str) -> None: ...

    def check_object(self, path: str, found: Any) -> None: ...


_guard = contextvars.ContextVar[Guard | None]("guard", default=None)
# Blocking replicas are built at the same time, and none may get a module that another is still loading.
_LOADING_FILES = threading.RLock()


@contextlib.contextmanager
def guarded_by(guard: Guard | None) -> Iterator[None]:
    """Meanwhile, every module that is loaded and every object that is located passes the guard."""
    token = _guard.set(guard)
    try:
        yield
    finally:
        _guard.reset(token)


def locate(path: str) -> Any:
    """The object at `package.module:Name`, `package.module.Name` or `folder/file.py:Name`."""
    source, _, name = path.rpartition(":" if ":" in path else ".")
    if not source or name == "py":
        raise NotFound(f"{path!r} is not an import path. Write module:Name or file.py:Name.")
    module = load_module(source)
    if not hasattr(module, name):
        names = [known for known, value in vars(module).items() if callable(value) and not known.startswith("_")]
        raise NotFound(f"{source} has no {name}. {suggest(name, names)}")
    if guard := _guard.get():
        guard.check_object(path, getattr(module, name))
    return getattr(module, name)


def load_module(source: str) -> ModuleType:
    """Import a module or a file. The current folder is searched first."""
    _search_first(os.getcwd())
    if guard := _guard.get():
        guard.check_source(source)
    in_checkout = Path("envs/adapters/adapter.py").exists() and Path("workers/pool.py").exists()
    if in_checkout:
        # There `envs` means this package, and a second copy of it would have its own Env class.
        package = sys.modules.setdefault("envs", sys.modules["gymwire.envs"])
        package.__path__ = list(dict.fromkeys([*package.__path__, os.path.abspath("envs")]))
        if source.startswith("envs.") and not source.endswith(".py"):
            source = f"gymwire.{source}"
    if source.endswith(".py"):
        with _LOADING_FILES:
            return _load_file(Path(source).expanduser().resolve(), source)
    # Each replica asks several times. Another thread may still be loading it, which `import_module` waits for.
    with contextlib.nullcontext() if source in sys.modules else _loading():
        try:
            return importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            raise NotFound(f"There is no module {source!r} in {os.getcwd()} or among the installed ones.") from None


def names_in(code: CodeType, operations: str = "") -> Iterator[str]:
    """The globals and attributes that a function's code names, in the `operations` that end so."""
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasname and each.opname.endswith(operations):
            yield each.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in(inner, operations)


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    """What a module's own code names while it loads is not the config's doing."""
    with gym_importable(), guarded_by(None):
        yield


def _load_file(file: Path, as_written: str) -> ModuleType:
    if not file.is_file():
        neighbours = [str(Path(as_written).with_name(other.name)) for other in file.parent.glob("*.py")]
        raise NotFound(f"There is no file {file}. {suggest(as_written, neighbours, '')}".strip())
    if file.parent != Path(__file__).parent:
        _search_first(str(file.parent))
    name = file.stem
    if "." in name or (name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(file)):
        name = f"file_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with _loading():
                spec.loader.exec_module(sys.modules[name])
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, ImportError) and "no known parent package" in str(error):
                module = ".".join(Path(os.path.relpath(file)).with_suffix("").parts)
                raise GymwireError(
                    f"{as_written} uses relative imports, so name it as a module of its package: {module}:<Name>."
                ) from None
            raise
    return sys.modules[name]


def _search_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)


def instantiate(value: Any, *leading: Any) -> Any:
    """Build every `{_target_: path, **arguments}` in plain data. `{_object_: path}` is imported and not called."""
    if isinstance(value, list):
        return [instantiate(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "_object_" in value:
        return locate(value["_object_"])
    arguments = {key: instantiate(item) for key, item in value.items() if key != "_target_"}
    if "_target_" not in value:
        return arguments
    target = locate(value["_target_"])
    try:
        signature(target).bind(*leading, **arguments)
    except TypeError as error:
        raise GymwireError(f"{value['_target_']} cannot be built from these arguments: {error}.") from None
    except ValueError:
        pass  # Built-ins have no signature to check.
    return target(*leading, **arguments)
