"""JSON that any reader accepts, whatever a dataset, a verifier or a server put into it."""

import json
import math
import sys
from decimal import Decimal
from typing import Any

_UNREADABLE = 10**sys.int_info.default_max_str_digits


def dumps(value: Any, indent: int | None = None) -> str:
    """NaN and the infinities become null, and an integer too long to read back, text."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(_mended(value), indent=indent)


def _mended(value: Any) -> Any:
    match value:
        case dict():
            return {key: _mended(inner) for key, inner in value.items()}
        case list() | tuple():
            return list(map(_mended, value))
        case float() if not math.isfinite(value):
            return None
        case int() if abs(value) >= _UNREADABLE:
            return str(Decimal(value))
    return value
