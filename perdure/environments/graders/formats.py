"""A model's text as data. XML and CSV hold only strings, so there the schema supplies the types."""

import csv
import io
import json
import tomllib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import xmltodict
import yaml

_MAX_ALIASES = 20
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_READERS: dict[str, Callable[[str], Any]] = {
    "integer": int,
    "number": float,
    "boolean": lambda text: _FLAGS[text.lower()],
    "string": str,
}


def _yaml(text: str, schema: Any) -> Any:
    events = yaml.parse(text, yaml.SafeLoader)
    if sum(isinstance(event, yaml.AliasEvent) for event in events) > _MAX_ALIASES:
        raise ValueError(f"It has over {_MAX_ALIASES} aliases, which could expand without end.")
    return yaml.safe_load(text)


def _xml(node: Any, schema: Any) -> Any:
    kind = _part(schema, "type")
    if kind == "object" and isinstance(node, dict):
        return {k: _xml(v, _part(_part(schema, "properties"), k)) for k, v in node.items()}
    if kind == "array":
        # The elements' own tag stands between a list and its members.
        members = next(iter(node.values())) if isinstance(node, dict) and len(node) == 1 else node
        members = members if isinstance(members, list) else [members] * (members is not None)
        return [_xml(member, _part(schema, "items")) for member in members]
    if node is None:
        return "" if kind == "string" else None
    return _scalar(node, [kind] if isinstance(kind, str) else [])


def _csv(text: str, schema: Any) -> Any:
    columns = _part(_part(schema, "items") or schema, "properties")

    def cell(name: str, value: Any) -> Any:
        kinds = _part(_part(columns, name), "type")
        if isinstance(kinds, list):
            return None if not value and "null" in kinds else _scalar(value, kinds)
        return _scalar(value, [kinds])

    return [{k: cell(k, v) for k, v in row.items()} for row in csv.DictReader(io.StringIO(text))]


def _scalar(value: Any, kinds: list[Any]) -> Any:
    """As the first of the types that it can be read as. Otherwise validation will object."""
    for kind in kinds if isinstance(value, str) else ():
        with suppress(KeyError, ValueError):
            return _READERS[kind](value)
    return value


def _part(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "json": lambda text, _: json.loads(text),
    "toml": lambda text, _: tomllib.loads(text),
    "yaml": _yaml,
    "xml": lambda text, schema: _xml(xmltodict.parse(text), schema),
    "csv": _csv,
}
