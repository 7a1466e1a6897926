"""LLM-agent episodes that survive crashes."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure.client.api import Client, Run, connect
    from perdure.core.errors import BadInput, PerdureError, ToolError
    from perdure.core.types import Failed, Image, Outcome, Response, Scored, Task, Verdict
    from perdure.environments.environment import Environment, tool

__all__ = [
    "BadInput",
    "Client",
    "Environment",
    "Failed",
    "Image",
    "Outcome",
    "PerdureError",
    "Response",
    "Run",
    "Scored",
    "Task",
    "ToolError",
    "Verdict",
    "connect",
    "tool",
]

# Names load on first use, lightest module first, so that `perdure --help` and a user's
# environment never pay for importing Temporal.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module in ("core.errors", "core.types", "environments.environment", "client.api"):
                if found := getattr(import_module(f"perdure.{module}"), name, None):
                    return found
        raise AttributeError(f"module 'perdure' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
