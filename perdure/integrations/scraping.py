"""Reading another package's wording from its source, without importing it."""

import ast
import hashlib
import json
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from perdure.core.plugins import MAY_CHANGE
from perdure.core.types import Json
from perdure.recipe.values import anchored

OR_BUILTIN = "or use Perdure's own prompt, whose scores will differ: --set agent.prompt=builtin"


def _name_or_path(given: Any, info: ValidationInfo) -> Any:
    return given if given in ("builtin", "upstream") else anchored(given, info)


# Runs are compared by the prompt's digest, so its file may move.
PromptSource = Annotated[str, BeforeValidator(_name_or_path), MAY_CHANGE]


def checked(fields: Json, known: str) -> Json:
    """Raise ValueError unless the digest is `known`, as wording is found only by its position."""
    found = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:12]
    if found != known:
        raise ValueError(f"its digest is {found}, not {known}")
    return fields


def sentence(node: Any, hole: str = "{}") -> str:
    """Give a string's or an f-string's text, with `hole` for each value. Other nodes give ""."""
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    if not any(isinstance(part, ast.Constant) for part in parts):
        return ""
    return "".join(str(part.value) if isinstance(part, ast.Constant) else hole for part in parts)


def assigned(tree: ast.AST, target: str) -> ast.expr:
    """Give the first value that is assigned or added to `target`, or raise LookupError."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign([name], value) | ast.AugAssign(name, _, value):
                if ast.unparse(name) == target and not isinstance(value, ast.BinOp | ast.BoolOp):
                    return value
    raise LookupError(target)


def function(tree: ast.AST, name: str) -> ast.FunctionDef:
    """Find the function with this name, or raise LookupError."""
    return [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == name][0]  # noqa: RUF015
