"""A user's `Environment` class as resources: rebuilt from its fields for every step."""

import ast
import inspect
import json
import math
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from perdure.environments.python import TOOL_MARK, Environment
from perdure.environments.resources import Observed, Session
from perdure.environments.tools import Tool
from perdure.environments.user_code import as_content, describe, invoke
from perdure.errors import BadInput, Fault, Permanent, ToolError, Transient, suggest
from perdure.text import one_line, parse_json, shorten
from perdure.types import Json, Response, ToolCall, Verdict


class InProcess:
    def __init__(self, kind: type[Environment], fields: Json) -> None:
        self._kind, self._fields = kind, fields
        self._tools = dict(_tools_of(kind))
        self.tools = tuple(tool.schema for tool in self._tools.values())
        self.may_prompt = _returns_something(kind.seed)
        self.survives_close = kind.close is Environment.close
        self._check_fields()

    async def seed(self, session: Session) -> Observed:
        with _faults("environment_error", "seed"):
            environment = self._restore(session)
            first = await invoke(environment.seed, session.task)
            return Observed(None if first is None else as_content(first), _save(environment))

    async def call(self, session: Session, call: ToolCall) -> Observed:
        offered = [tool["name"] for tool in session.tools if tool.get("name") in self._tools]
        if call.name not in offered:
            problem = f"Unknown tool {shorten(call.name, 80)!r}. {suggest('', offered)}"
            return Observed(_error(problem), session.state, invalid=True)
        with _faults("environment_error", call.name):
            try:
                arguments = self._tools[call.name].bind(call.arguments)
            except ValueError as error:
                problem = f"Invalid tool call arguments: {error}"
                return Observed(_error(problem), session.state, invalid=True)
            environment = self._restore(session)
            try:
                content = as_content(await invoke(getattr(environment, call.name), **arguments))
            except ToolError as error:
                content = _error(str(error))
            return Observed(content, _save(environment))

    async def verify(self, session: Session, response: Response) -> Verdict:
        with _faults("verifier_error", "verify"):
            return _as_verdict(await invoke(self._restore(session).verify, session.task, response))

    async def close(self, session: Session) -> None:
        if not self.survives_close:
            with _faults("environment_error", "close"):
                await invoke(self._restore(session).close)

    def _restore(self, session: Session) -> Environment:
        environment = _from_json(self._kind, json.dumps(session.state or self._fields))
        object.__setattr__(environment, "_episode_id", str(session.episode))
        return environment

    def _check_fields(self) -> None:
        name, known = self._kind.__name__, self._kind.model_fields
        for key in self._fields.keys() - known.keys():
            raise BadInput(
                f"environment.fields: {name} has no field {key!r}. {suggest(key, known)}"
            )
        try:
            _save(_from_json(self._kind, json.dumps(self._fields)))
        except ValidationError as invalid:
            error = invalid.errors()[0]
            raise BadInput(
                f"{'.'.join(map(str, (name, *error['loc'])))}: {error['msg']}. Give it a default "
                "in the class, or a fitting value under environment.fields in the recipe."
            ) from None
        except Fault as fault:
            raise BadInput(str(fault)) from None


def _tools_of(kind: type[Environment]) -> Iterator[tuple[str, Tool]]:
    # An override of a tool is a tool, and the order is that of the source.
    members = (member for base in reversed(kind.__mro__) for member in vars(base).items())
    for name in {name: None for name, value in members if _is_tool(value)}:
        try:
            yield name, Tool(name, getattr(kind, name))
        except Exception as error:
            problem = one_line(str(error), 300)
            raise BadInput(f"{kind.__name__}.{name} cannot be a tool: {problem}") from None


def _is_tool(member: Any) -> bool:
    return inspect.isfunction(member) and hasattr(member, TOOL_MARK)


def _returns_something(method: Callable[..., Any]) -> bool:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, SyntaxError):
        return True
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(tree))


@contextmanager
def _faults(kind: str, method: str) -> Iterator[None]:
    try:
        yield
    except Fault:
        raise
    except Exception as error:
        raise Transient(kind, f"{method}() raised {describe(error)}") from error


def _error(message: str) -> str:
    return json.dumps({"error": message})


def _from_json(kind: type[Environment], text: str) -> Environment:
    return kind.model_validate_json(text, by_name=True)


def _save(environment: Environment) -> Json:
    """The fields as JSON, checked to come back the same: a silent change would mis-score."""
    name = type(environment).__name__
    try:
        text = environment.model_dump_json(round_trip=True, by_alias=False, warnings=False)
        state: Json = parse_json(text)
        again = _from_json(type(environment), text)
    except ValueError as error:
        raise _unsaved(
            f"The fields of {name} cannot be saved: {one_line(str(error), 300)}"
        ) from None
    for key in type(environment).model_fields:
        was, now = getattr(environment, key), getattr(again, key)
        if was != now and repr(was) != repr(now):
            shown = (one_line(repr(value), 80) for value in (was, now))
            raise _unsaved("{}.{} is {}, but would come back as {}".format(name, key, *shown))
    return state


def _unsaved(problem: str) -> Permanent:
    cure = "Give each field the exact type of what it holds, such as dict[int, tuple[int, int]]."
    return Permanent("environment_error", f"{problem}. {cure}")


def _as_verdict(given: Any) -> Verdict:
    verdict = given if isinstance(given, Verdict) else Verdict(given)
    if not hasattr(verdict.reward, "__float__") or not math.isfinite(verdict.reward):
        raise Permanent(
            "verifier_error",
            f"verify() gave the reward {one_line(repr(verdict.reward), 80)}. "
            "Return a finite number, or a perdure.Verdict that holds one.",
        )
    # NumPy's numbers and arrays have tolist().
    info = to_jsonable_python(dict(verdict.info), fallback=lambda value: value.tolist())
    return Verdict(float(verdict.reward), bool(verdict.mask_sample), parse_json(json.dumps(info)))
