"""Transcripts are their owner's, so the folders that hold them are closed to others and to git."""

import re
from contextlib import suppress
from pathlib import Path

_GITIGNORE = "# Perdure keeps transcripts here.\n*\n"
_OF_TEMPORAL = re.compile(r"\..*|state\.db.*|ports\.json|server\.log|\w+\.lock")


def make_home(home: Path) -> None:
    """Make the home private. If the user keeps files in it too, close only Perdure's parts."""
    home = home.resolve()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    theirs = Path.cwd().is_relative_to(home) or Path.home().resolve().is_relative_to(home)
    parts = [part for part in (home / "temporal", home / "journal") if _is_our_part(part)]
    only_ours = all(path in parts or _is_our_gitignore(path) for path in home.iterdir())
    for folder in [home] if not theirs and (only_ours or home.name == ".perdure") else parts:
        keep_private(folder)


def keep_private(folder: Path) -> None:
    """Close a folder to other users and to git. It must hold only Perdure's files."""
    # A mounted volume may belong to somebody else, who has then decided who reads it.
    with suppress(PermissionError):
        folder.chmod(0o700)
    with suppress(FileExistsError), (folder / ".gitignore").open("x") as file:
        file.write(_GITIGNORE)


def _is_our_part(folder: Path) -> bool:
    """Say whether Perdure made the folder. A project may have its own `temporal` or `journal`."""
    if not folder.is_dir() or folder.is_symlink():
        return False
    if folder.name == "temporal":
        return all(_OF_TEMPORAL.fullmatch(path.name) for path in folder.iterdir())
    runs = (path for path in folder.iterdir() if not path.name.startswith("."))
    return all(any((run / key).is_dir() for key in ("plans", "tasks", "files")) for run in runs)


def _is_our_gitignore(path: Path) -> bool:
    return path.name == ".gitignore" and path.read_bytes() == _GITIGNORE.encode()
