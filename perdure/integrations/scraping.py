"""Reading another package's wording from its source, without importing it."""

import ast
from typing import Any


def sentence(node: Any, hole: str = "{}") -> str:
    """A string or an f-string, with `hole` for each value. Any other node gives ""."""
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    if not any(isinstance(part, ast.Constant) for part in parts):
        return ""
    return "".join(str(part.value) if isinstance(part, ast.Constant) else hole for part in parts)


def assigned(tree: ast.AST, target: str) -> ast.expr:
    """The first value that is assigned or added to `target`. Raises LookupError."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign([name], value) | ast.AugAssign(name, _, value):
                if ast.unparse(name) == target and not isinstance(value, ast.BinOp | ast.BoolOp):
                    return value
    raise LookupError(target)


def function(tree: ast.AST, name: str) -> ast.FunctionDef:
    """Raises LookupError."""
    return [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == name][0]  # noqa: RUF015
