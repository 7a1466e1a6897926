"""The seam between steps and an agent whose loop the workflow runs."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from perdure.core.reply import Reply
from perdure.core.types import Json, ToolCall
from perdure.environments.backend import ToolResult
from perdure.journal.episode import Episode


@dataclass(frozen=True)
class AgentAction:
    """What the agent makes of its task, a reply or a tool's result. Each field is a record's."""

    items: tuple[Json, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    termination: str | None = None
    """Set when the turn is over, once any calls have run."""
    agent: Json | None = None
    """Its new state, if that changed."""
    drop_calls: bool = False
    prompt: tuple[Json, ...] = ()
    tools: tuple[Json, ...] | None = None
    """On opening: what it puts in place of the row's prompt and the environment's tools."""


class StepAgent(Protocol):
    """All it knows is the episode so far, which holds its own state as `episode.agent`."""

    async def open(self, episode: Episode) -> AgentAction:
        """Called again after a retry or a rebuild, and then goes on from where it was."""

    def request(self, row: Json, episode: Episode) -> Json:
        """The next model request, in the Responses API's terms."""

    def read(self, episode: Episode, items: tuple[Json, ...], reply: Reply) -> AgentAction: ...

    def observe(self, episode: Episode, call: ToolCall, result: ToolResult) -> AgentAction: ...

    async def close(self, episode: Episode) -> None: ...


@runtime_checkable
class Shortens(Protocol):
    """An agent for which a full context need not be the end."""

    def shorten(self, episode: Episode) -> AgentAction: ...
