"""`${NAME}` in a recipe's value stands for a variable of the worker, so no secret is stored."""

import os
import re
from collections.abc import Iterable

from perdure.core.errors import BadInput

_REFERENCE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")


def names_in(values: Iterable[str]) -> list[str]:
    return [name for value in values for name in _REFERENCE.findall(value)]


def filled(value: str, key: str) -> str:
    """Give the value of the recipe's `key`, with each variable filled in from this process."""
    return _REFERENCE.sub(lambda found: variable(found[1], key), value)


def variable(name: str, key: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise BadInput(f"{key} needs the variable {name}, which is not set. Export it.")
    return value
