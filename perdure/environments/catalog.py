"""Finding the class that a recipe names, and the code that a worker agrees to run."""

import hashlib
import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from cachetools import LRUCache

from perdure.environments.counter import Counter
from perdure.environments.in_process import InProcess
from perdure.environments.python import Environment
from perdure.environments.resources import Resources
from perdure.environments.user_code import describe
from perdure.errors import BadInput, Unavailable, suggest
from perdure.recipe.schema import EnvironmentSpec

SHIPPED: dict[str, type[Environment]] = {"counter": Counter}


@dataclass(frozen=True)
class Code:
    kind: type[Environment]
    digest: str | None


def load(name: str) -> Code:
    """Import what `environment.type` names. Only a client does this, for its own recipe."""
    if name in SHIPPED:
        return Code(SHIPPED[name], None)
    source, colon, attribute = name.rpartition(":")
    if not colon:
        raise BadInput(
            f"environment.type: {name!r} is not a shipped type. {suggest(name, SHIPPED)} "
            "For a class of your own, write FILE.py:Class or module:Class."
        )
    module = _import(source)
    kind: Any = getattr(module, attribute, None)
    if not _is_environment(kind):
        raise BadInput(
            f"{source} has no top-level subclass of perdure.Environment named {attribute!r}. "
            + suggest(attribute, (found.__name__ for found in _environments_in(module)))
        )
    return Code(kind, _digest(kind))


class Catalog:
    """What one worker runs: the shipped types, and the classes that its operator gave it."""

    def __init__(self) -> None:
        self._classes: dict[tuple[str, str | None], type[Environment]] = {}
        self._resources = LRUCache[tuple[str, str | None], Resources](256)

    def add(self, code: Code) -> None:
        self._classes[code.kind.__qualname__, code.digest] = code.kind

    def add_module(self, source: str) -> None:
        if not (kinds := _environments_in(_import(source))):
            raise BadInput(f"--import {source}: it has no subclass of perdure.Environment.")
        for kind in kinds:
            self.add(Code(kind, _digest(kind)))

    def has(self, name: str, digest: str | None) -> bool:
        return name in SHIPPED or (name.rpartition(":")[2], digest) in self._classes

    def resources(self, spec: EnvironmentSpec, digest: str | None) -> Resources:
        key = (spec.model_dump_json(), digest)
        if key not in self._resources:
            self._resources[key] = InProcess(self._class(spec.type, digest), spec.fields)
        return self._resources[key]

    def _class(self, name: str, digest: str | None) -> type[Environment]:
        source, _, attribute = name.rpartition(":")
        if kind := SHIPPED.get(name) or self._classes.get((attribute, digest)):
            return kind
        known = any(attribute == other for other, _ in self._classes)
        raise Unavailable(
            "wrong_worker",
            f"This worker {'has other code for' if known else 'did not import'} {attribute}. "
            f"Start one with the run's code: perdure worker episodes --import {source}",
        )


_digests: dict[ModuleType, str] = {}


def _digest(kind: type[Environment]) -> str:
    """Of the class's file as it was when first asked for, which is the code that is loaded."""
    module = sys.modules[kind.__module__]
    if module not in _digests:
        path = Path(getattr(module, "__file__", None) or "")
        _digests[module] = _hash(path.read_bytes() if path.is_file() else b"")
    return _digests[module]


def _hash(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _import(source: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    if source.endswith(".py") and not path.is_file():
        raise BadInput(f"The environment file {path} does not exist. Check the path.")
    try:
        if source.endswith(".py"):
            return _import_file(path)
        _look_in(Path.cwd())
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise BadInput(f"{source} does not import: {describe(error)}") from None


def _import_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    # Named for its content too, so that a program which outlives an edit loads the new code.
    name = f"perdure_user_{_hash(bytes(path) + source)}"
    if name not in sys.modules:
        _look_in(path.parent)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        _digests[module] = _hash(source)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _look_in(folder: Path) -> None:
    """Let user code import its neighbours. Last on the path, they hide no installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _is_environment(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Environment) and value is not Environment


def _environments_in(module: ModuleType) -> list[type[Environment]]:
    return [value for value in vars(module).values() if _is_environment(value)]
