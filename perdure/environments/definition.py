"""Checks of an `Environment` class that need no episode, and so run before any starts."""

import ast
import inspect
import json
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import ValidationError

from perdure.core.errors import BadInput, Fault, invalid_field, suggest
from perdure.core.text import one_line
from perdure.core.tracebacks import describe
from perdure.core.types import Json
from perdure.environments.environment import TOOL_MARK, Environment
from perdure.environments.state import from_json, save
from perdure.environments.tools import Tool

_HOOKS = {"seed": ["task"], "verify": ["task", "response"], "close": []}


def check_class(kind: type[Environment], fields: Json) -> None:
    name = kind.__name__
    for key in fields.keys() - kind.model_fields.keys():
        hint = suggest(key, kind.model_fields)
        raise BadInput(f"environment.fields: {name} has no field {key!r}. {hint}")
    try:
        environment = from_json(kind, json.dumps(fields))
        save(environment)
    except ValidationError as invalid:
        raise BadInput(
            f"{invalid_field(invalid, name)}. Give it a default "
            "in the class, or a fitting value under environment.fields in the recipe."
        ) from None
    except Fault as fault:
        raise BadInput(str(fault)) from None
    except Exception as error:
        raise BadInput(f"{name} cannot be built: {one_line(describe(error), 400)}") from None
    for hook, arguments in _HOOKS.items():
        try:
            inspect.signature(getattr(environment, hook)).bind(*arguments)
        except TypeError:
            wanted = ", ".join(["self", *arguments])
            raise BadInput(f"{name}.{hook} must be a method that takes ({wanted}).") from None


def tools_of(kind: type[Environment]) -> Iterator[tuple[str, Tool]]:
    # An override of a tool is a tool, and the order is that of the source.
    members = (member for base in reversed(kind.__mro__) for member in vars(base).items())
    for name in {name: None for name, value in members if _is_tool(value)}:
        try:
            if name in _HOOKS:
                raise TypeError("Perdure itself calls the method of that name. Rename the tool.")
            yield name, Tool(name, getattr(kind, name))
        except Exception as error:
            problem = one_line(str(error), 300)
            raise BadInput(f"{kind.__name__}.{name} cannot be a tool: {problem}") from None


def _is_tool(member: Any) -> bool:
    return inspect.isfunction(member) and hasattr(member, TOOL_MARK)


def returns_something(method: Callable[..., Any]) -> bool:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, SyntaxError, TypeError):
        return True
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(tree))
