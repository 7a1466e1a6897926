"""JSON that any reader accepts, whatever a dataset, a verifier or a server put into it."""

import json
import math
import re
import sys
from contextlib import suppress
from decimal import Decimal
from typing import Any

_LARGEST = sys.float_info.max
_LONG_NUMBER = re.compile(r"(?<![0-9])[0-9]{309}")


def dumps(value: Any, indent: int | None = None) -> str:
    """NaN and the infinities become null, and an integer beyond a float's range becomes text."""
    with suppress(ValueError):
        if not _LONG_NUMBER.search(text := json.dumps(value, indent=indent, allow_nan=False)):
            return text
    return json.dumps(_strict(value), indent=indent)


def _strict(value: Any, key: object = None) -> Any:
    match value:
        case dict():
            return {name: _strict(inner, name) for name, inner in value.items()}
        case list() | tuple():
            return [_strict(inner, key) for inner in value]
        case float() if value == -math.inf and key in ("generation_log_probs", "logprobs"):
            # A trainer needs a number here, and this one stands for a probability of 0 too.
            return -_LARGEST
        case float() if not math.isfinite(value):
            return None
        case int() if abs(value) > _LARGEST:
            # Unlike str(), Decimal has no limit on digits.
            return str(Decimal(value))
    return value
