"""Why no reply in a format can fit a schema. Only what is certain is reported."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from perdure.environments.graders.schemas import KINDS, Schema, Shape

_XML_NAME = re.compile(r"#text|@?[^\W\d][\w.:-]*")
_CELLS = KINDS - {"object", "array"}
_FLAT = (
    "CSV holds one object or an array of them, with plain values. Flatten it, or change schema_type"
)


def obstacle(schema: Schema, form: str) -> str | None:
    """Say why no reply can fit, if so. `form` is a schema_type, or "arguments" for a call."""
    return _Search(schema, form).within([schema.root], "$", ())


@dataclass(frozen=True)
class _Search:
    schema: Schema
    form: str

    def within(
        self, schemas: list[Any], path: str, above: tuple[tuple[Shape, str], ...]
    ) -> str | None:
        ways = [(s, kind) for s in self.schema.shapes(schemas) for kind in sorted(s.kinds)]
        if self.form == "csv":
            # A nested column that may be null is won only by a model that withholds its data.
            ways = [way for way in ways if way[1] != "null"] or ways
        reasons = []
        for shape, kind in ways:
            reason = self._in_format(kind, path, above) or self._of(shape, kind, path, above)
            if not reason:
                return None
            reasons.append(reason)
        return reasons[0] if reasons else f"no value can stand at {path}. Allow one, or remove it"

    def _in_format(self, kind: str, path: str, above: tuple[tuple[Shape, str], ...]) -> str | None:
        parent = above[-1][1] if above else None
        if self.form == "csv":
            allowed = {None: {"object", "array"}, "array": {"object"}, "object": _CELLS}[parent]
            if kind not in allowed:
                return f"{path} has the type {kind}, but {_FLAT}"
        if self.form == "toml" and not parent and kind != "object":
            return f"{path} has the type {kind}, but TOML holds an object. Change schema_type"
        if self.form == "toml" and parent == "array" and kind == "null":
            return f"{path} is null, which TOML cannot write. Change schema_type"
        if self.form == "arguments" and not parent and kind != "object":
            return f"{path} is no object, as a call's arguments are. Set tool_payload_key"
        return None

    def _of(
        self, shape: Shape, kind: str, path: str, above: tuple[tuple[Shape, str], ...]
    ) -> str | None:
        if any(_same(shape, outer) for outer, _ in above) and shape.parts and kind == "object":
            return f"{path} is required, so the value nests without end. Let it be null"
        if problem := self._contradiction(shape, kind):
            return f"no value can stand at {path}, where {problem}. Loosen the schema there"
        inside = []
        if kind == "object":
            unwritable = (name for name in shape.names if not _XML_NAME.fullmatch(name))
            if self.form == "xml" and (name := next(unwritable, None)) is not None:
                return f"{name!r} in {path} cannot be an XML tag. Rename it, or change schema_type"
            inside = [(shape.of(name), f"{path}.{name}") for name in shape.names]
        elif kind == "array":
            # A table's columns matter even if it may be empty.
            least = max([*shape.every("minItems"), 1 if self.form == "csv" else 0])
            inside = [(shape.at(n), f"{path}[{n}]") for n in range(min(int(least), 8))]
            if inside and any(_same(shape, outer) for outer, _ in above):
                return f"{path} must hold itself without end. Let it be empty"
        reasons = (self.within(*member, (*above, (shape, kind))) for member in inside)
        return next(filter(None, reasons), None)

    def _contradiction(self, shape: Shape, kind: str) -> str | None:
        if any(part in ({}, True) for part in shape.every("not")):
            return "`not` rules out everything"
        for values in shape.every("enum") + [[value] for value in shape.every("const")]:
            if not any(self.schema.holds(value, shape) for value in values):
                return "none of the listed values fits the rest"
        if kind in ("number", "integer"):
            return None if _has_number(shape, kind) else "no number is within the bounds"
        if not (size := {"string": "Length", "array": "Items", "object": "Properties"}.get(kind)):
            return None
        names = set(shape.names if kind == "object" else ())
        if max([*shape.every(f"min{size}"), len(names)]) > min(
            [*shape.every(f"max{size}"), math.inf]
        ):
            return f"max{size} is less than what is required"
        for branches in shape.every("oneOf"):
            if kind == "object" and sum(_met_by(names, branch) for branch in branches) > 1:
                return "oneOf allows one of the properties, and every property is required"
        if kind == "object" and any(_met_by(names, part) for part in shape.every("not")):
            return "`not` forbids a property, and every property is required"
        return None


def _same(one: Shape, other: Shape) -> bool:
    return set(map(id, one.parts)) == set(map(id, other.parts))


def _met_by(names: set[str], schema: Any) -> bool:
    return isinstance(schema, dict) and [*schema] == ["required"] and names >= {*schema["required"]}


def _has_number(shape: Shape, kind: str) -> bool:
    def numbers(keyword: str) -> list[Fraction]:
        # In draft 4, exclusiveMinimum is a flag.
        given = [n for n in shape.every(keyword) if not isinstance(n, bool)]
        return [Fraction(str(n)) for n in given if n not in (math.inf, -math.inf)]

    excluded = numbers("exclusiveMinimum") + numbers("exclusiveMaximum")
    lows = numbers("minimum") + numbers("exclusiveMinimum")
    highs = numbers("maximum") + numbers("exclusiveMaximum")
    if not lows or not highs:
        return True
    low, high = max(lows), min(highs)
    tries = [(low + high) / 2]
    if steps := numbers("multipleOf") or ([Fraction(1)] if kind == "integer" else []):
        tries = [(math.ceil(low / steps[0]) + n) * steps[0] for n in (0, 1)]
    return any(low <= n <= high and n not in excluded for n in tries)
