"""The seam between steps and any kind of environment: Python, a remote server, a sandbox."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

from perdure.types import EpisodeId, Json, Response, Task, ToolCall, Verdict

Content: TypeAlias = str | list[Json]
"""Text, or Responses API content parts."""


@dataclass(frozen=True)
class Session:
    """An episode's resources as its last record left them."""

    episode: EpisodeId
    position: int
    """With the episode, this names the step alike on every attempt."""
    task: Task
    tools: tuple[Json, ...]
    state: Json
    """Whatever the environment needs to go on: fields, cookies, a sandbox's id."""


@dataclass(frozen=True)
class Observed:
    content: Content | None
    state: Json
    invalid: bool = False
    """The call named no tool or did not fit its schema, so nothing ran."""
    unlabelled: bool = False
    """A seed may have made something that only its state, not the episode's id, leads back to."""


class Resources(Protocol):
    """Holds nothing of any one episode. Methods raise `Fault`; a model's mistake is content."""

    @property
    def tools(self) -> tuple[Json, ...]:
        """Offered when the row has none of its own."""

    @property
    def may_prompt(self) -> bool:
        """Whether the seed can supply the prompt, so that rows need none."""

    @property
    def survives_close(self) -> bool:
        """Whether the saved state is still all there is to know after `close`."""

    async def seed(self, session: Session) -> Observed: ...

    async def call(self, session: Session, call: ToolCall) -> Observed: ...

    async def verify(self, session: Session, response: Response) -> Verdict: ...

    async def close(self, session: Session) -> None:
        """May be called twice, and for a seed that never finished."""
