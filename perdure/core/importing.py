"""Importing a user's file or module, and telling one version of it from another."""

import hashlib
import importlib
import marshal
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from perdure.core.errors import BadInput
from perdure.core.tracebacks import describe

_sources: dict[str, bytes] = {}
_folders: set[Path] = set()


def import_user_code(source: str) -> ModuleType:
    path, is_file = Path(source).expanduser().resolve(), source.endswith(".py")
    if is_file and not path.is_file():
        raise BadInput(f"The file {path} does not exist. Check the path.")
    folder = path.parent if is_file else Path.cwd()
    # Last on the path, the user's neighbouring files can hide no installed package.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    _folders.add(folder)
    try:
        module = _import_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        _check_neighbours(folder)
        raise BadInput(f"{source} does not import: {describe(error)}") from None
    _check_neighbours(folder)
    return module


@cache
def digest_of(kind: Any) -> str:
    """Give the digest of the class's file, as it was when the class was loaded or first used."""
    path = Path(getattr(sys.modules[kind.__module__], "__file__", None) or "")
    if source := _sources.get(kind.__module__) or (path.is_file() and path.read_bytes()):
        return _hash(source)
    # A notebook's class has no file.
    codes = (getattr(member, "__code__", None) for member in vars(kind).values())
    return _hash(b"".join(marshal.dumps(code.replace(co_filename=""), 2) for code in codes if code))


def _hash(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _import_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    # The name depends on the content too, so a program that outlives an edit loads the new code.
    name = f"perdure_user_{_hash(bytes(path) + source)}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__, _sources[name] = str(path), source
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _check_neighbours(folder: Path) -> None:
    """Raise BadInput if another project has loaded a module with the name of one in `folder`."""
    others = _folders - {folder}
    for ours in folder.iterdir() if others else ():
        if ours.suffix == ".py" or (ours / "__init__.py").exists():
            loaded = Path(getattr(sys.modules.get(ours.stem), "__file__", None) or "/")
            theirs = loaded.parent if loaded.name == "__init__.py" else loaded
            if theirs.name == ours.name and theirs.parent in others:
                raise BadInput(
                    f"{ours} cannot be imported beside {theirs}, which has the same name. "
                    "Rename one, or run the two projects in separate processes."
                )
