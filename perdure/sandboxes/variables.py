"""The worker's variables that a sandbox is given, and hiding their values in what comes out."""

import os
from collections.abc import Iterable

from perdure.core import keys
from perdure.core.errors import FaultKind, Unavailable
from perdure.core.text import redact
from perdure.recipe.schema import Recipe
from perdure.sandboxes import archives


def passed_variables(recipe: Recipe) -> dict[str, str]:
    if missing := [name for name in recipe.environment.pass_env if name not in os.environ]:
        raise Unavailable(
            FaultKind.WRONG_WORKER,
            f"environment.pass_env names {missing[0]}, which is not set. Set it.",
        )
    return {name: os.environ[name] for name in recipe.environment.pass_env}


def hidden(text: str, variables: dict[str, str]) -> str:
    """Hide every key in the text, whether or not the sandbox was given its variable."""
    for name, value in variables.items():
        if keys.is_key(value, surely=keys.marks_a_secret(name)):
            text = text.replace(value, f"[{name}]")
    return redact(text)


def as_logs(members: Iterable[archives.Member], variables: dict[str, str]) -> bytes:
    """Pack logs for the user's machine: only plain files, without keys, the first of each name."""
    files: dict[str, bytes] = {}
    for info, data in members:
        if info.isreg():
            text = hidden(data.decode(errors="surrogateescape"), variables)
            files.setdefault(hidden(info.name, variables), text.encode(errors="surrogateescape"))
    return archives.pack(files)
