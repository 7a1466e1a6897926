"""Does the reply have the shape of the row's JSON Schema? Its values are not judged."""

import re
import textwrap
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, model_validator

from perdure.core.text import one_line
from perdure.core.types import Response, Verdict
from perdure.environments.graders.grader import Grader, arguments_of, check_offered

if TYPE_CHECKING:
    from perdure.environments.graders.schemas import Schema

_NO_ANSWER = ("empty_response", "parse_error", "missing_tool_call", "tool_arguments_parse_error")
_FENCE = re.compile(r"[ \t]*(`{3,}|~{3,})[ \t]*([\w+-]*)\s*")


class _Row(BaseModel):
    schema_str: str
    schema_type: Literal["json", "yaml", "xml", "toml", "csv"] = "json"
    response_mode: Literal["text", "tool_call"] | None = None
    tool_name: str | None = None
    tool_payload_key: str | None = None
    responses_create_params: Any = None

    @property
    def form(self) -> str:
        if self.response_mode == "tool_call":
            return "json" if self.tool_payload_key else "arguments"
        return self.schema_type

    @model_validator(mode="after")
    def _winnable(self) -> Self:
        try:
            _schema(self.schema_str, self.form)
        except ValueError as error:
            raise ValueError(f"schema_str: {one_line(str(error), 400)}") from None
        if self.response_mode == "tool_call" and self.tool_name:
            check_offered("tool_name", self.tool_name, self.responses_create_params)
        return self


class _Miss(Exception):
    """A reply that does not match. The arguments are the row's error_type and error_message."""


class MatchingSchema(Grader):
    Row = _Row
    fences: bool = False
    """This allows the data to be in a Markdown code block, which many tasks forbid."""

    def _grade(self, row: _Row, response: Response) -> Verdict:
        schema = _schema(row.schema_str, row.form)
        try:
            if row.response_mode == "tool_call":
                _check(_payload(row, response), schema)
            else:
                self._check_text(response.text, row.form, schema)
        except _Miss as miss:
            kind, message = miss.args
            if kind == "schema_error":
                return self._masked(message)
            info = {"error_type": kind, "error_message": one_line(str(message), 200)}
            return Verdict(0, info=info | {"no_answer": kind in _NO_ANSWER})
        return Verdict(1, info={"error_type": None, "error_message": None, "no_answer": False})

    def _masked(self, error: Exception, kind: str = "schema_error") -> Verdict:
        return super()._masked(error, kind)

    def _check_text(self, text: str, form: str, schema: "Schema") -> None:
        try:
            # Try the whole text first, as one of its strings may hold a code block.
            _check(_parsed(text, form, schema), schema)
        except _Miss:
            if not self.fences or (block := _last_block(text, form)) is None:
                raise
            _check(_parsed(block, form, schema), schema)


@lru_cache(maxsize=256)
def _schema(source: str, form: str) -> "Schema":
    # At the top, these imports would add a fifth of a second to the start of every run.
    from perdure.environments.graders.schemas import Schema
    from perdure.environments.graders.winnable import obstacle

    try:
        schema = Schema(source)
        if reason := obstacle(schema, form):
            raise ValueError(reason)
    except RecursionError:
        raise ValueError("it nests too deeply, or a $ref leads to itself. Simplify it") from None
    return schema


def _check(value: Any, schema: "Schema") -> None:
    from referencing.exceptions import Unresolvable

    try:
        complaint = schema.complaint(value)
    except Unresolvable as error:
        raise _Miss("schema_error", error) from None
    except (RecursionError, TypeError, ValueError, OverflowError) as error:
        raise _Miss("validation_error", error) from None
    if complaint:
        raise _Miss("validation_error", complaint)


def _parsed(text: str, form: str, schema: "Schema") -> Any:
    from perdure.environments.graders.formats import parse

    if not text.strip():
        raise _Miss("empty_response", "The model said nothing.")
    try:
        return parse(text, form, schema)
    except Exception as error:  # Each format's parser raises its own errors.
        raise _Miss("parse_error", error) from None


def _last_block(text: str, form: str) -> str | None:
    """Give only the last code block, so offering several gains nothing. None means no whole one."""
    blocks: dict[str, str | None] = {}
    lines = iter(text.split("\n"))
    for opening in filter(None, map(_FENCE.fullmatch, lines)):
        inside: list[str] = []
        language = opening[2].lower().replace("yml", "yaml")
        blocks[language] = None
        for line in lines:
            if line.strip().startswith(opening[1]) and not line.strip().strip(opening[1]):
                blocks[language] = textwrap.dedent("\n".join(inside))
                break
            inside.append(line)
    return next((blocks[name] for name in (form, "", "text", "plaintext") if name in blocks), None)


def _payload(row: _Row, response: Response) -> Any:
    if len(calls := response.tool_calls) != 1:
        kind = "multiple_tool_calls" if calls else "missing_tool_call"
        raise _Miss(kind, f"It made {len(calls)} calls, not one.")
    if row.tool_name and calls[0].name != row.tool_name:
        raise _Miss("wrong_tool_name", f"It called {calls[0].name}, not {row.tool_name}.")
    try:
        arguments = arguments_of(calls[0].arguments)
    except ValueError as error:
        raise _Miss("tool_arguments_parse_error", error) from None
    if not (key := row.tool_payload_key):
        return arguments
    if not (isinstance(arguments, dict) and key in arguments):
        raise _Miss("missing_tool_payload_key", f"Its arguments have no {key}.")
    return arguments[key]
