"""A row's JSON Schema, in which every property is required and no other is allowed.

That rule is checked beside the schema. Written into it, it would set the parts of an `allOf`
against each other, and change the meaning of `if` and `not`.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

KINDS = frozenset({"object", "array", "string", "number", "integer", "boolean", "null"})


@dataclass(frozen=True)
class Shape:
    """One way to fit a schema: parts that all hold, with a branch taken at each choice."""

    parts: tuple[dict[str, Any], ...]

    def every(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def kinds(self) -> frozenset[str]:
        if not any(map(self.every, ("type", "enum", "const"))):
            # Strictly, a schema with properties and no type would accept a plain string too.
            if self.every("properties") or self.every("required"):
                return frozenset({"object"})
            if self.every("items"):
                return frozenset({"array"})
        kinds = KINDS
        for given in self.every("type"):
            named = {given} if isinstance(given, str) else set(given)
            kinds &= named | {"integer"} if "number" in named else named
        return kinds

    @property
    def names(self) -> list[str]:
        """List the properties that an object must have."""
        listed = [k for part in self.every("properties") for k in part if part[k] is not False]
        return list(dict.fromkeys(listed + [k for part in self.every("required") for k in part]))

    def allows(self, name: str) -> bool:
        """Say whether an object may have this property although it is not in `names`."""
        conditional = [p for p in self.every("then") + self.every("else") if isinstance(p, dict)]
        return (
            not self.every("properties")
            or any(self.every("additionalProperties"))
            or {} in self.every("additionalProperties")
            or any(re.search(p, name) for part in self.every("patternProperties") for p in part)
            or any(name in part.get("properties", ()) for part in conditional)
        )

    def of(self, name: str) -> list[Any]:
        """Give the schemas that apply to one property."""
        schemas = []
        for part in self.parts:
            own = [s for p, s in part.get("patternProperties", {}).items() if re.search(p, name)]
            if name in part.get("properties", ()):
                own.append(part["properties"][name])
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def at(self, index: int) -> list[Any]:
        """Give the schemas that apply to one member of an array."""
        schemas = []
        for part in self.parts:
            first, others = part.get("prefixItems", []), part.get("items", True)
            if isinstance(others, list):
                first, others = others, part.get("additionalItems", True)
            schemas.append(first[index] if index < len(first) else others)
        return schemas


class Schema:
    def __init__(self, source: str) -> None:
        """Parse and check the schema. Raise ValueError with advice on how to correct it."""
        try:
            self.root = json.loads(source)
        except ValueError as error:
            raise ValueError(f"it is not JSON ({error}). Write the schema as JSON") from None
        for part in _walk(self.root):
            _normalize(part)
        draft = _draft(self.root)
        keys = self.root.keys() if isinstance(self.root, dict) else set()
        if keys and not keys & draft.VALIDATORS.keys():
            raise ValueError(
                "it has no keyword of JSON Schema, so every reply would fit. "
                "Give the schema itself, with its type and properties"
            )
        resource = DRAFT202012.create_resource(self.root)
        self._resolver = Registry().resolver_with_root(resource)
        for part in _walk(self.root):
            if "$ref" in part:
                # This raises now for a reference that leads nowhere, or round in a circle.
                list(islice(self.shapes([part]), 1000))
        keywords = {"multipleOf": _multiple_of, "oneOf": _one_of}
        # With a registry of its own, it fetches no $ref from the network.
        self._validator = extend(draft, keywords)(self.root, registry=Registry())  # type: ignore[no-untyped-call]

    def shapes(self, schemas: Sequence[Any], parts: tuple[Any, ...] = ()) -> Iterator[Shape]:
        """Yield every way to fit all of the schemas at once."""
        if not schemas:
            yield Shape(parts)
            return
        first, *rest = schemas
        if first is True:
            yield from self.shapes(rest, parts)
        elif first is not False:
            rest += first.get("allOf", [])
            if "$ref" in first:
                rest.append(self._follow(first["$ref"]))
            for some in first.get("anyOf", [True]):
                for one in first.get("oneOf", [True]):
                    yield from self.shapes([some, one, *rest], (*parts, first))

    def holds(self, value: Any, shape: Shape) -> bool:
        return self._valid(value, shape) and not self._gap_in(value, shape, "$")

    def complaint(self, value: Any) -> str | None:
        if first := next(self._validator.iter_errors(value), None):
            return f"{first.json_path}: {first.message}"
        return self._gap(value, [self.root], "$")

    def _valid(self, value: Any, shape: Shape) -> bool:
        return all(self._validator.evolve(schema=part).is_valid(value) for part in shape.parts)

    def _gap(self, value: Any, schemas: list[Any], path: str) -> str | None:
        """Name a property that is missing or unexpected in an otherwise valid value."""
        shapes, gap = list(self.shapes(schemas)), None
        for shape in shapes:
            taken = len(shapes) == 1 or self._valid(value, shape)
            if taken and not (gap := self._gap_in(value, shape, path)):
                break
        return gap

    def _gap_in(self, value: Any, shape: Shape, path: str) -> str | None:
        for kind, python in (("object", dict), ("array", list)):
            if shape.kinds == {kind} and not isinstance(value, python):
                return f"{path}: it is not an {kind}"
        inside = []
        if isinstance(value, dict):
            names = shape.names
            if missing := [name for name in names if name not in value]:
                return f"{path}: {missing[0]!r} is a required property"
            if extra := [name for name in value if name not in names and not shape.allows(name)]:
                return f"{path}: {extra[0]!r} is not in the schema"
            inside = [(v, shape.of(name), f"{path}.{name}") for name, v in value.items()]
        elif isinstance(value, list):
            inside = [(v, shape.at(n), f"{path}[{n}]") for n, v in enumerate(value)]
        return next(filter(None, (self._gap(*member) for member in inside)), None)

    def _follow(self, reference: str) -> Any:
        try:
            target = self._resolver.lookup(reference).contents
        except Unresolvable:
            target = None
        if not isinstance(target, dict | bool):
            raise ValueError(f"$ref {reference!r} leads to no schema in it. Put that in its $defs")
        return target


def _walk(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield a schema and all its subschemas, but not the data in an `enum` or a `default`."""
    inner = schema if isinstance(schema, list) else []
    if isinstance(schema, dict):
        yield schema
        try:
            inner = list(DRAFT202012.subresources_of(schema))
        except (AttributeError, TypeError):
            return  # The check against the draft says what is wrong with it.
    for part in inner:
        yield from _walk(part)


def _normalize(part: dict[str, Any]) -> None:
    if part.get("nullable") in (True, "true") and isinstance(kind := part.get("type"), str | list):
        kinds = [kind] if isinstance(kind, str) else kind
        part["type"] = kinds if "null" in kinds else [*kinds, "null"]
    if part.get("nullable") in (True, "true"):
        if isinstance(part.get("enum"), list) and None not in part["enum"]:
            part["enum"].append(None)
        if "$ref" in part and "anyOf" not in part:
            part["anyOf"] = [{"$ref": part.pop("$ref")}, {"type": "null"}]
    if "properties" in part:
        # Schemas that went through XML have these garbled. This module's rule replaces both.
        if not isinstance(part.get("required", []), list):
            del part["required"]
        if not isinstance(part.get("additionalProperties", False), dict | bool):
            del part["additionalProperties"]


def _draft(root: Any) -> Any:
    """Choose a validator. Try the newest draft first, as schemas often name too old a one."""
    drafts: list[Any] = [Draft202012Validator]
    if isinstance(root, dict) and isinstance(named := root.pop("$schema", None), str):
        drafts.append(validator_for({"$schema": named}, default=Draft202012Validator))
    for draft in drafts:
        try:
            draft.check_schema(root)
        except SchemaError as error:
            problem = f"at {error.json_path}, {error.message[:200]}"
        else:
            return draft
    raise ValueError(f"{problem}. Correct it to valid JSON Schema")


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[ValidationError]:
    """Check `multipleOf` with fractions, since in binary floats 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _one_of(validator: Any, branches: list[Any], value: Any, schema: Any) -> Any:
    """Check an object's `oneOf` as `anyOf`: it fits many branches until properties are compared."""
    named = all(isinstance(b, dict) and b.keys() & {"properties", "$ref"} for b in branches)
    keyword = "anyOf" if named and isinstance(value, dict) else "oneOf"
    return Draft202012Validator.VALIDATORS[keyword](validator, branches, value, schema)
