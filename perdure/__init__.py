"""LLM-agent episodes that survive crashes."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure.agents.agent import StepAgent
    from perdure.client.api import Client, Run, connect
    from perdure.core.errors import (
        BadInput,
        PerdureError,
        Permanent,
        ToolError,
        Transient,
        Unavailable,
    )
    from perdure.core.plugins import Options
    from perdure.core.reply import Reply
    from perdure.core.traits import EnvironmentTraits
    from perdure.core.types import Failed, Image, Outcome, Response, Scored, Task, ToolCall, Verdict
    from perdure.environments.backend import EnvironmentBackend, SeedResult, Session, ToolResult
    from perdure.environments.environment import Environment, tool
    from perdure.journal.episode import EpisodeState
    from perdure.journal.record import AgentAction
    from perdure.models.answer import Answer
    from perdure.models.api import ModelApi, ModelRequest
    from perdure.recipe.dataset import DatasetFormat
    from perdure.sandboxes.sandbox import (
        FoundSandbox,
        SandboxGone,
        SandboxLabel,
        SandboxProvider,
        ScriptResult,
    )
    from perdure.sandboxes.spec import SandboxSpec

__all__ = [
    "AgentAction",
    "Answer",
    "BadInput",
    "Client",
    "DatasetFormat",
    "Environment",
    "EnvironmentBackend",
    "EnvironmentTraits",
    "EpisodeState",
    "Failed",
    "FoundSandbox",
    "Image",
    "ModelApi",
    "ModelRequest",
    "Options",
    "Outcome",
    "PerdureError",
    "Permanent",
    "Reply",
    "Response",
    "Run",
    "SandboxGone",
    "SandboxLabel",
    "SandboxProvider",
    "SandboxSpec",
    "Scored",
    "ScriptResult",
    "SeedResult",
    "Session",
    "StepAgent",
    "Task",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "Transient",
    "Unavailable",
    "Verdict",
    "connect",
    "tool",
]
_MODULES = """
    core.errors core.types environments.environment core.plugins core.reply journal.record
    journal.episode recipe.dataset sandboxes.sandbox models.api environments.backend agents.agent
    client.api
"""

# Names load on first use, lightest module first, so that `perdure --help` and a user's
# environment never pay for importing Temporal.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module in _MODULES.split():
                if found := getattr(import_module(f"perdure.{module}"), name, None):
                    return found
        raise AttributeError(f"module 'perdure' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
