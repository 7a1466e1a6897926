"""Checking what a verifier gave, and making it fit to be stored."""

import math
from typing import Any

from pydantic_core import to_jsonable_python

from perdure.core import strict_json
from perdure.core.errors import FaultKind, Permanent
from perdure.core.text import one_line, parse_json
from perdure.core.types import Verdict


def as_verdict(given: Any) -> Verdict:
    verdict = given if isinstance(given, Verdict) else Verdict(given)
    if not hasattr(verdict.reward, "__float__") or not math.isfinite(verdict.reward):
        raise Permanent(
            FaultKind.VERIFIER_ERROR,
            f"verify() gave the reward {one_line(repr(verdict.reward), 80)}. "
            "Return a finite number, or a perdure.Verdict that holds one.",
        )
    # NumPy's numbers and arrays have tolist().
    info = to_jsonable_python(dict(verdict.info), fallback=lambda value: value.tolist())
    stored = parse_json(strict_json.dumps(info))
    return Verdict(float(verdict.reward), bool(verdict.mask_sample), stored)
