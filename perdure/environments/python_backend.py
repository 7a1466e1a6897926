"""The backend for a user's `Environment` class, recreated from its fields for every step."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from pydantic import JsonValue
from pydantic_core import to_json

from perdure.core import plugins
from perdure.core.connections import Connections
from perdure.core.errors import BadInput, Fault, FaultKind, Permanent, ToolError, Transient, suggest
from perdure.core.tracebacks import describe
from perdure.core.traits import EnvironmentTraits
from perdure.core.types import Json, Response, StepName, ToolCall, Verdict
from perdure.environments.backend import (
    TOOL_ERROR,
    EnvironmentBackend,
    SeedResult,
    Session,
    ToolResult,
    mistake,
    unknown_tool,
)
from perdure.environments.bad_values import BadValue, is_bad_value
from perdure.environments.definition import check_class, returns_something, tools_of
from perdure.environments.environment import Environment
from perdure.environments.graders.grader import Grader
from perdure.environments.state import from_json, save
from perdure.environments.tools import Tool
from perdure.environments.user_code import as_content, invoke, still_running
from perdure.environments.verdicts import as_verdict
from perdure.recipe.schema import Recipe


class PythonBackend(EnvironmentBackend):
    class Options(plugins.Options):
        fields: dict[str, JsonValue] = {}

    options: Options
    copies_state = True

    def __init__(self, recipe: Recipe, connections: Connections) -> None:
        super().__init__(recipe, connections)
        kind: Any = recipe.environment.find()
        self._kind: type[Environment] = kind
        self._tools, self.traits = _inspected(kind)
        self.tools = tuple(tool.schema for tool in self._tools.values())

    def check(self) -> None:
        check_class(self._kind, self.options.fields)
        if self._kind.verify is Environment.verify and not self.recipe.skip_verification:
            raise BadInput(
                f"{self._kind.__name__} has no verify(self, task, response). "
                "Write one that returns the reward, or pass --skip-verification."
            )

    def check_row(self, row: Json) -> None:
        if issubclass(self._kind, Grader):
            self._kind.read(row)

    def state_lost(self, session: Session, step: StepName, fault: Fault) -> bool:
        return False

    async def seed(self, session: Session) -> SeedResult:
        with _faults(FaultKind.ENVIRONMENT_ERROR, "seed"):
            environment = self._restore(session)
            first = await invoke(session.episode, environment.seed, session.task)
            content = None if first is None else as_content(first, "seed")
            unlabelled = not self.traits.survives_close and not hasattr(environment, "_labelled")
            return SeedResult(content, save(environment), unlabelled=unlabelled)

    async def call(self, session: Session, call: ToolCall) -> ToolResult:
        if refusal := unknown_tool(session, call):
            return refusal
        if call.name not in self._tools:
            raise Permanent(
                FaultKind.ENVIRONMENT_ERROR,
                f"The row offers the tool {call.name!r}, but {self._kind.__name__} has no method "
                f"of that name marked @perdure.tool. {suggest(call.name, self._tools)}",
            )
        with _faults(FaultKind.ENVIRONMENT_ERROR, call.name):
            try:
                arguments = self._tools[call.name].bind(call.arguments)
            except ValueError as error:
                return mistake(session, f"Invalid tool call arguments: {error}")
            environment = self._restore(session)
            try:
                result = await invoke(session.episode, getattr(environment, call.name), **arguments)
            except ToolError as error:
                said = as_content(json.dumps({"error": str(error)}), call.name)
                return ToolResult(said, save(environment), error=TOOL_ERROR)
            except Exception as error:
                if is_bad_value(error):
                    cause = f"{call.name}() raised {describe(error)}"
                    raise BadValue(cause, error, call.arguments) from error
                raise
            return ToolResult(as_content(result, call.name), save(environment))

    async def verify(self, session: Session, response: Response) -> Verdict:
        with _faults(FaultKind.VERIFIER_ERROR, "verify"):
            return as_verdict(
                await invoke(session.episode, self._restore(session).verify, session.task, response)
            )

    async def close(self, session: Session) -> None:
        if not self.traits.survives_close:
            with _faults(FaultKind.ENVIRONMENT_ERROR, "close"):
                await invoke(session.episode, self._restore(session).close)
            if names := still_running(session.episode):
                raise Permanent(
                    FaultKind.ENVIRONMENT_ERROR, f"{names[0]}() was cut off, and is still running."
                )

    def _restore(self, session: Session) -> Environment:
        environment = from_json(self._kind, to_json(session.state or self.options.fields))
        object.__setattr__(environment, "_episode_id", str(session.episode))
        return environment


@lru_cache(256)
def _inspected(kind: type[Environment]) -> tuple[dict[str, Tool], EnvironmentTraits]:
    traits = EnvironmentTraits(
        state="records" if kind.close is Environment.close else "outside",
        gives_prompt=returns_something(kind.seed),
    )
    return dict(tools_of(kind)), traits


@contextmanager
def _faults(kind: str, method: str) -> Iterator[None]:
    try:
        yield
    except Fault:
        raise
    except Exception as error:
        raise Transient(kind, f"{method}() raised {describe(error)}") from error
