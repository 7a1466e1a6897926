"""Does the reply have the shape of the row's JSON Schema? Its values are not judged."""

import json
from typing import Any, Literal

from pydantic import BaseModel

from perdure.environments.graders.grader import Grader, messages
from perdure.text import one_line
from perdure.types import Response, Task, Verdict


class _Row(BaseModel):
    schema_str: str
    schema_type: Literal["json", "yaml", "xml", "toml", "csv"] = "json"
    response_mode: Literal["text", "tool_call"] | None = None
    tool_name: str | None = None
    tool_payload_key: str | None = None


class _Miss(Exception):
    """Its arguments are the row's error_type and error_message."""


class MatchingSchema(Grader):
    Row = _Row

    def verify(self, task: Task, response: Response) -> Verdict:
        try:
            _judge(self.read(task), response)
        except _Miss as miss:
            kind, message = miss.args
            info = {"error_type": kind, "error_message": one_line(str(message), 200)}
            # A broken schema is no mistake of the model's.
            return Verdict(0, mask_sample=kind == "schema_error", info=info)
        return Verdict(1, info={"error_type": None, "error_message": None})


def _judge(row: _Row, response: Response) -> None:
    # Imported here, as they would add a fifth of a second to the start of every run.
    from jsonschema import Draft202012Validator, SchemaError
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        Draft202012Validator.check_schema(schema := _closed(json.loads(row.schema_str)))
    except (ValueError, TypeError, SchemaError) as error:
        raise _Miss("schema_error", error) from None
    given = (
        _payload(row, response)
        if row.response_mode == "tool_call"
        else _text(row, response, schema)
    )
    try:
        # With a registry of its own, it fetches no $ref from the network.
        errors = Draft202012Validator(schema, registry=Registry()).iter_errors(given)
        if first := next(errors, None):
            raise _Miss("validation_error", f"{first.json_path}: {first.message}")
    except Unresolvable as error:
        raise _Miss("schema_error", error) from None
    except (RecursionError, TypeError, ValueError, OverflowError) as error:
        raise _Miss("validation_error", error) from None


def _closed(schema: Any) -> Any:
    """Every property becomes required, and no other is allowed."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: _closed(value) for key, value in schema.items()}
    if "properties" in schema:
        inner |= {"required": list(schema["properties"]), "additionalProperties": False}
    return inner


def _text(row: _Row, response: Response, schema: Any) -> Any:
    from perdure.environments.graders.formats import PARSERS

    if not (text := "".join(messages(response))).strip():
        raise _Miss("empty_response", "The model said nothing.")
    try:
        return PARSERS[row.schema_type](text, schema)
    except Exception as error:  # Each format's parser has its own.
        raise _Miss("parse_error", error) from None


def _payload(row: _Row, response: Response) -> Any:
    if len(calls := response.tool_calls) != 1:
        kind = "multiple_tool_calls" if calls else "missing_tool_call"
        raise _Miss(kind, f"It made {len(calls)} calls, not one.")
    if row.tool_name and calls[0].name != row.tool_name:
        raise _Miss("wrong_tool_name", f"It called {calls[0].name}, not {row.tool_name}.")
    try:
        arguments = json.loads(calls[0].arguments)
    except (ValueError, RecursionError) as error:
        raise _Miss("tool_arguments_parse_error", error) from None
    if not (key := row.tool_payload_key):
        return arguments
    if not (isinstance(arguments, dict) and key in arguments):
        raise _Miss("missing_tool_payload_key", f"Its arguments have no {key}.")
    return arguments[key]
