"""From task folders to rows. Their files are copied, so workers need no access to the folders."""

import hashlib
import json
import os
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from perdure.core.errors import BadInput
from perdure.core.files import read_text
from perdure.core.text import parse_json
from perdure.core.types import Json
from perdure.integrations.harbor.config import DESCRIPTIVE, Config
from perdure.integrations.harbor.task import HARBOR, Part, Task
from perdure.recipe.dataset import chosen
from perdure.recipe.yaml_file import read_yaml
from perdure.sandboxes.folders import archive_of, inside

_PARTS = ("environment", "tests", "solution")
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_CANARIES = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)*(?:[ \t]*\n)*", re.I)


def find(dataset: str, patterns: Sequence[str]) -> dict[str, Path]:
    """Give the folder of each task whose name matches a pattern. No patterns means all tasks."""
    root = Path(os.path.normpath(dataset))
    root = root.parent if root.name == "task.toml" else root
    if not root.is_dir():
        raise BadInput(f"The dataset {root} is not a folder. Give a task's, or a folder of them.")
    inside = sorted(path for path in root.iterdir() if not path.name.startswith("."))
    found = {path.name: path for path in ([root] if _is_task(root) else filter(_is_task, inside))}
    if not found:
        raise BadInput(f"Neither {root} nor a folder in it has a task.toml. Check --dataset.")
    names = list(found)
    return {names[n]: found[names[n]] for n in chosen([[name] for name in names], patterns, root)}


def row_of(folder: Path, keep: Callable[[bytes], str]) -> Json:
    """Make a task's row, or raise ValueError or BadInput. `keep` stores an archive by digest."""
    tree = _toml(folder)
    running = {key: value for key, value in tree.items() if key not in DESCRIPTIVE}
    config = Config.read(running, "task.toml")
    instruction = _CANARIES.sub("", _text(folder, "instruction.md"))
    if not instruction.strip():
        raise ValueError("instruction.md is empty. Write the task in it")
    parts = {name: _part(folder, name, keep) for name in _PARTS if (folder / name).is_dir()}
    task = Task(config=config, instruction=instruction, parts=parts)
    stored = task.model_dump(mode="json", exclude_defaults=True)
    digest = hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
    metadata = parse_json(json.dumps(tree.get("metadata", {}), default=str))
    return {"task_digest": f"sha256:{digest}", "task_metadata": metadata, HARBOR: stored}


def _is_task(folder: Path) -> bool:
    """Say whether a folder is a task. One without task.toml counts, so that it gets refused."""
    return any((folder / name).exists() for name in ("task.toml", "instruction.md"))


def _toml(folder: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(folder, "task.toml"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"task.toml is not TOML: {error}. Correct it") from None


def _text(folder: Path, name: str) -> str:
    if not (folder / name).exists():
        raise ValueError(f"{name} is missing. Add it")
    return read_text(inside(folder, folder / name), "file")


def _part(folder: Path, name: str, keep: Callable[[bytes], str]) -> Part:
    top = folder / name
    compose_file = next((file for file in _COMPOSE_FILES if (top / file).is_file()), None)
    return Part(
        digest=keep(archive_of(folder, name)),
        dockerfile=(top / "Dockerfile").is_file(),
        compose_file=compose_file,
        compose=read_yaml(top / compose_file, "Compose file")[0] if compose_file else None,
    )
