"""Lengths of time, as people write them."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator

_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_TERM = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"
_LONGEST = 365 * 86400


def parse_duration(value: Any) -> float:
    text = str(value).strip().lower()[:100]
    try:
        seconds = float(text)
    except ValueError:
        terms = re.findall(_TERM, text) if re.fullmatch(f"(?:{_TERM})+", text) else []
        seconds = sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in terms)
    if not 0 < seconds <= _LONGEST:
        raise ValueError(
            f"{value!r} is not a length of time above 0 and up to a year. "
            "Write one like 90, 90s, 20m or 1.5h"
        )
    return seconds


def format_duration(seconds: float) -> str:
    """Give the shortest exact spelling of a length of time."""
    unit, size = next(((u, s) for u, s in (("h", 3600), ("m", 60)) if seconds % s == 0), ("s", 1))
    return f"{seconds / size:.15g}{unit}"


Duration = Annotated[float, BeforeValidator(parse_duration)]
