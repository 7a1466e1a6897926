"""What a step changed in a JSON value, so that state which grows is stored in linear space."""

import json
from typing import Any

from perdure.core.types import Json


def diff(old: Any, new: Any) -> Json | None:
    """Give {"set": value}, {"append": tail} or {"keys": {key: delta}}, or None for no change."""
    if isinstance(old, dict) and isinstance(new, dict) and list(new)[: len(old)] == list(old):
        changes = {k: diff(old[k], v) if k in old else {"set": v} for k, v in new.items()}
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
    return old is new or json.dumps(old) == json.dumps(new)
