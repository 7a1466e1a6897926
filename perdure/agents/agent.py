"""The seam between steps and an agent whose loop the workflow runs."""

from dataclasses import dataclass
from typing import Protocol

from perdure.environments.resources import Observed
from perdure.journal.episode import Episode
from perdure.types import Json, ToolCall


@dataclass(frozen=True)
class Move:
    """What the agent makes of a reply or a tool's result."""

    items: tuple[Json, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    termination: str | None = None
    """Set when the turn is over, once any calls have run."""
    agent: Json | None = None
    """Its new state, if that changed."""


class Agent(Protocol):
    """All it knows is the episode so far, which holds its own state as `episode.agent`."""

    async def open(self, episode: Episode) -> Json:
        """Its state at the start, or on a retry the state to go on from."""

    def request(self, row: Json, episode: Episode) -> Json:
        """The next model request, in the Responses API's terms."""

    def read(self, episode: Episode, items: tuple[Json, ...], details: Json) -> Move: ...

    def observe(self, episode: Episode, call: ToolCall, result: Observed) -> Move: ...

    async def close(self, episode: Episode) -> None: ...
