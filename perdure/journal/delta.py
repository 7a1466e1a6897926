"""What a step changed in a JSON value, so that state which grows is stored in linear space."""

import operator
from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from perdure.core.types import Json


def diff(old: Any, new: Any) -> Json | None:
    """Give {"set": value}, {"append": tail} or {"keys": {key: delta}}, or None for no change."""
    # Skipping the values that == finds equal is many times as quick, and nearly always right.
    delta = _diff(old, new, operator.eq)
    return delta if _same(patched(old, delta), new) else _diff(old, new, _same)


def _diff(old: Any, new: Any, equal: Callable[[Any, Any], bool]) -> Json | None:
    if isinstance(old, dict) and isinstance(new, dict) and list(new)[: len(old)] == list(old):
        changes = {
            key: _diff(old[key], value, equal) if key in old else {"set": value}
            for key, value in new.items()
            if not (key in old and equal(old[key], value))
        }
        changed = {key: change for key, change in changes.items() if change}
        return {"keys": changed} if changed else None
    if isinstance(old, list | str) and type(new) is type(old) and _same(old, new[: len(old)]):
        return {"append": new[len(old) :]} if len(new) > len(old) else None
    return None if _same(old, new) else {"set": new}


def patched(old: Any, delta: Json | None) -> Any:
    """Give `old` with the delta applied, without changing `old` itself."""
    if delta is None:
        return old
    if "keys" in delta:
        return old | {key: patched(old.get(key), change) for key, change in delta["keys"].items()}
    return old + delta["append"] if "append" in delta else delta["set"]


def _same(old: Any, new: Any) -> bool:
    # Python's == would take 1, 1.0 and True for one value, and ignore the order of keys.
    if old is new or isinstance(old, str):
        return bool(old is new or old == new)
    return to_json(old) == to_json(new)
