"""Arrow and pandas give every object in a column the keys of all the others, with null as value.

Rows are stored as they came, and the padding is taken off whenever their request is read.
"""

from typing import Any

from perdure.core.types import Json

_SCHEMAS = ("parameters", "schema", "input_schema")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("default", "const", "enum", "examples")
_OPTIONS = ("metadata", "reasoning", "text", "tool_choice", "stream_options")
_NEEDED = ("strict", "parameters")
"""A Gym server refuses a function that lacks one of these, though either may be null."""


def unpadded(params: Json) -> Json:
    """Give a row's request without the nulls inside its fields. It need not be valid."""
    clean = params | {key: _option(params[key]) for key in _OPTIONS if params.get(key)}
    if isinstance(items := params.get("input"), list):
        clean["input"] = list(map(_item, items))
    if isinstance(tools := params.get("tools"), list):
        clean["tools"] = list(map(_tool, tools))
    # pandas has no whole numbers in a column with gaps.
    if isinstance(limit := params.get("max_output_tokens"), float) and limit.is_integer():
        clean["max_output_tokens"] = int(limit)
    return clean


def _given(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: inner for key, inner in value.items() if inner is not None}


def _item(item: Any) -> Any:
    if isinstance(item := _given(item), dict):
        for key in ("content", "output", "summary"):
            if isinstance(parts := item.get(key), list):
                item[key] = list(map(_given, parts))
    return item


def _tool(tool: Any) -> Any:
    if not (isinstance(tool, dict) and tool.get("type") in ("function", None)):
        return _option(tool)
    clean = _option(tool)
    return {key: clean.get(key) for key in tool if key in clean or key in _NEEDED}


def _option(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {k: _schema(v) if k in _SCHEMAS else _option(v) for k, v in _given(value).items()}


def _schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_schema, schema))
    if not isinstance(schema, dict):
        return schema
    clean: Json = {}
    for key, value in schema.items():
        if value is None:
            if key == "default" or (key == "const" and _may_be_null(schema)):
                clean[key] = None
        elif key in _BY_NAME and isinstance(value, dict):
            clean[key] = {name: _schema(inner) for name, inner in _given(value).items()}
        else:
            clean[key] = value if key in _DATA else _schema(value)
    return clean


def _may_be_null(schema: Json) -> bool:
    """Beside any other type, `const: null` would allow no value at all."""
    kinds = schema.get("type") or "null"
    return "null" in (kinds if isinstance(kinds, list) else [kinds])
