"""Parsing a model's text. Where a format leaves a value's type open, the schema supplies it."""

import csv
import datetime
import io
import math
import re
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import xmltodict
import yaml

from perdure.environments.graders.grader import strict_json
from perdure.environments.graders.schemas import Schema, Shape

_MAX_ALIASES = 20
_TAG = "tag:yaml.org,2002:"
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class _Either:
    """A value that can be read in several ways."""

    readings: tuple[Any, ...]


class _Loader(yaml.SafeLoader):
    """A loader that keeps both readings where YAML 1.1 and 1.2 disagree: `no`, 12:30, 1e3."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if not isinstance(node, yaml.ScalarNode) or node.style:
            return super().construct_object(node, deep)
        text, kind = node.value, node.tag.removeprefix(_TAG)
        if kind in ("timestamp", "value"):
            return text
        value = super().construct_object(node, deep)
        if kind == "str" and _NUMBER.fullmatch(text):
            return _Either((text, float(text)))
        old_flag = kind == "bool" and text.lower() not in _FLAGS
        old_number = kind in ("int", "float") and re.search("[:_]|^0[0-9]", text)
        return _Either((text, value)) if old_flag or old_number else value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Keep every key as text, even 1990 or `on`, since a schema's property names are."""
        self.flatten_mapping(node)
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise ValueError("A key is not text.")
        return {key.value: self.construct_object(value, deep) for key, value in node.value}


@dataclass
class _Typing:
    """This gives each value the first reading that fits. If none does, validation fails later."""

    schema: Schema
    form: str
    # Each branch of a schema reads the same nodes, which takes exponential time without a cache.
    _known: dict[tuple[int, ...], tuple[Any, Any]] = field(default_factory=dict)

    def typed(self, node: Any, schemas: list[Any]) -> Any:
        if (key := (id(node), *map(id, schemas))) not in self._known:
            self._known[key] = node, self._best(node, schemas)
        return self._known[key][1]

    def _best(self, node: Any, schemas: list[Any]) -> Any:
        misfits = []
        for shape in list(self.schema.shapes(schemas)) or [Shape(())]:
            for value in self._readings(node, shape):
                if self.schema.holds(value, shape):
                    return value
                misfits.append(value)
        return misfits[0]

    def _readings(self, node: Any, shape: Shape) -> Iterator[Any]:
        if isinstance(node, _Either):
            for reading in node.readings:
                yield from self._readings(reading, shape)
        elif isinstance(node, list):
            yield [self.typed(member, shape.at(n)) for n, member in enumerate(node)]
        elif (
            self.form == "xml"
            and shape.every("type") + shape.every("items")
            and "array" in shape.kinds
        ):
            yield from self._xml_lists(node, shape)
        else:
            yield from self._single(node, shape)

    def _is_nullable(self, schemas: list[Any]) -> bool:
        """Say whether a schema allows null explicitly, and not just by naming no type."""
        return any(
            any(map(shape.every, ("type", "enum", "const"))) and self.schema.holds(None, shape)
            for shape in self.schema.shapes(schemas)
        )

    def _xml_lists(self, node: Any, shape: Shape) -> Iterator[Any]:
        if isinstance(node, dict) and len(node) == 1:
            # The members' own tag may stand between a list and its members.
            [inner] = node.values()
            yield from self._readings(inner if isinstance(inner, list) else [inner], shape)
        yield from self._readings([] if node is None else [node], shape)
        yield from self._single(node, shape)

    def _single(self, node: Any, shape: Shape) -> Iterator[Any]:
        if isinstance(node, dict):
            # TOML can express null only by leaving the key out.
            names = shape.names if self.form == "toml" else []
            absent = {name: None for name in names if self._is_nullable(shape.of(name))}
            yield absent | {name: self.typed(v, shape.of(name)) for name, v in node.items()}
        elif self.form in ("xml", "csv"):
            yield from _from_text(node or "")
            if node is None:
                yield {}
        elif isinstance(node, datetime.date | datetime.time):
            yield node.isoformat()
        elif isinstance(node, float) and not math.isfinite(node):
            raise ValueError(f"{node} is no number that a schema can describe.")
        else:
            yield node


def _from_text(text: str) -> Iterator[Any]:
    yield text
    word = text.strip().lower()
    if _NUMBER.fullmatch(word) and math.isfinite(float(word)):
        yield int(word) if word.lstrip("+-").isdigit() else float(word)
    if word in _FLAGS:
        yield _FLAGS[word]
    if word in ("", "null"):
        yield None


def _yaml(text: str, schema: Schema) -> Any:
    events = yaml.parse(text, yaml.SafeLoader)
    if sum(isinstance(event, yaml.AliasEvent) for event in events) > _MAX_ALIASES:
        raise ValueError(f"It has over {_MAX_ALIASES} aliases, which could expand without end.")
    document = yaml.load(text, _Loader)
    if isinstance(document, str | None) and schema.complaint(document):
        raise ValueError("It is plain text.")
    return document


def _toml(text: str, schema: Schema) -> Any:
    if not (document := tomllib.loads(text)):
        raise ValueError("It holds only comments.")
    return document


def _xml(text: str, schema: Schema) -> Any:
    def without_namespaces(path: Any, key: str, value: Any) -> Any:
        return None if key.startswith(("@xmlns", "@xsi:")) else (key, value)

    document = xmltodict.parse(text.strip(), postprocessor=without_namespaces)
    [inner] = document.values()
    # XML demands one root, which the schema may name or not.
    if any("object" in shape.kinds for shape in schema.shapes([schema.root])):
        named = any(document.keys() == set(s.names) for s in schema.shapes([schema.root]))
        return _Either((document, inner) if named else (inner, document))
    if isinstance(inner, str) and schema.complaint(inner) and not _NUMBER.fullmatch(inner):
        raise ValueError("It is plain text in a tag.")
    return inner


def _csv(text: str, schema: Schema) -> Any:
    reader = csv.reader(io.StringIO(text.strip()), skipinitialspace=True, strict=True)
    header, *lines = [line for line in reader if line and line != [""]]
    header = [name.strip() for name in header]
    roots = list(schema.shapes([schema.root]))
    columns = [
        set(s.names) for root in roots for s in (root, *schema.shapes(root.at(0))) if s.names
    ]
    if columns and not any(names & set(header) for names in columns):
        raise ValueError("Its first line names none of the columns.")
    if not columns and (len(header) < 2 or any(re.search(r"[.!?]$", name) for name in header)):
        raise ValueError("Its first line is prose, and no row of names.")
    if not lines and set(header) not in columns:
        raise ValueError("It has no rows, and its one line is not the header.")
    if len(set(header)) < len(header) or any(len(line) != len(header) for line in lines):
        raise ValueError("Each row must have one cell for each column.")
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    if len(rows) == 1 and not any("array" in root.kinds for root in roots):
        return rows[0]
    return _Either((rows, rows[0])) if len(rows) == 1 else rows


_PARSERS: dict[str, Callable[[str, Schema], Any]] = {
    "yaml": _yaml,
    "toml": _toml,
    "xml": _xml,
    "csv": _csv,
}


def parse(text: str, form: str, schema: Schema) -> Any:
    """Parse the text in the format `form`. Each format's parser raises its own errors."""
    text = text.strip("\ufeff")
    if form == "json":
        return strict_json(text)
    return _Typing(schema, form).typed(_PARSERS[form](text, schema), [schema.root])
