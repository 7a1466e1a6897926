"""The seam between steps and any kind of environment: Python, a remote server, a sandbox."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from perdure.core.errors import Fault, suggest
from perdure.core.text import shorten
from perdure.core.types import EpisodeId, Json, Response, StepName, Task, ToolCall, Verdict
from perdure.journal.episode import Episode
from perdure.journal.files import Files, digest_of
from perdure.journal.inputs import row_for_server
from perdure.journal.keyless import cut_and_logged
from perdure.journal.plan import Plan, Row

Content: TypeAlias = str | list[Json]
"""Text, or Responses API content parts."""
TIMEOUT = "timeout"
TOOL_ERROR = "tool_error"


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
    files: Files
    row: Json = field(default_factory=dict)
    """The task as Gym's collector would send it, with its sampling and its indices."""
    observation: tuple[Json, ...] = ()
    """What the seed added to the prompt."""
    maybe_repeat: bool = False
    """Whether an earlier attempt may have done some of the step's work."""


@dataclass(frozen=True)
class ToolResult:
    content: Content | None
    state: Json
    invalid: bool = False
    """The call named no tool or did not fit its schema, so nothing ran."""
    error: str | None = None
    """The kind of mistake that the agent made."""
    cause: str | None = None
    """For the user, if a broken tool or too short a limit would look the same as that mistake."""
    unlabelled: bool = False
    """A seed may have made something that only its state, not the episode's id, leads back to."""
    stepwise: bool = False
    """From a seed: the environment takes each whole reply of the model as one call."""
    turn: tuple[Json, ...] | None = None
    """From such an environment: the items that answer the reply, and whether that was the last."""
    ending: str | None = None
    machine: str | None = None
    """From a seed: the one machine that can go on with this session."""
    agent_limit: float | None = None

    def __post_init__(self) -> None:
        # Here, before an agent shortens it and before a replay compares it with the record.
        content, turn = cut_and_logged((self.content, self.turn))
        object.__setattr__(self, "content", content)
        object.__setattr__(self, "turn", turn)

    def items(self, call: ToolCall) -> tuple[Json, ...]:
        output = {"type": "function_call_output", "call_id": call.call_id, "output": self.content}
        return (output,) if self.turn is None else self.turn

    def digest(self, call: ToolCall) -> str:
        return digest_of(json.dumps(self.items(call)).encode())


@dataclass(frozen=True)
class Logged(Verdict):
    logs: bytes = b""
    """An archive to keep with the episode."""


class EnvironmentBackend(Protocol):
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

    @property
    def tied(self) -> bool:
        """Whether only the process that seeded a session can go on with it."""

    def check_row(self, row: Json) -> None:
        """Before the run. Raises ValueError, naming the field."""

    def state_lost(self, session: Session, step: StepName, fault: Fault) -> bool:
        """After a fault: whether the step needs state that must now be given up for lost."""

    async def seed(self, session: Session) -> ToolResult: ...

    async def call(self, session: Session, call: ToolCall) -> ToolResult: ...

    async def verify(self, session: Session, response: Response) -> Verdict: ...

    async def close(self, session: Session) -> None:
        """May be called twice, and for a seed that never finished."""


def session_of(
    plan: Plan, row: Row, at: Episode, files: Files, maybe_repeat: bool = False
) -> Session:
    sent = row_for_server(plan, row, at.id.repeat)
    rest = at.environment, files, sent, at.observation, maybe_repeat
    return Session(at.id, at.position, Task(row.fields), at.tools or (), *rest)


def mistake(session: Session, problem: str, kind: str = "bad_arguments") -> ToolResult:
    """For a call that could not be run."""
    return ToolResult(json.dumps({"error": problem}), session.state, invalid=True, error=kind)


def failed(session: Session, kind: str, problem: str, cause: str) -> ToolResult:
    """For a call that ran and gave no result. Its changes are discarded."""
    return ToolResult(json.dumps({"error": problem}), session.state, error=kind, cause=cause)


def unknown_tool(
    session: Session, call: ToolCall, allowed: Callable[[str], bool] = bool
) -> ToolResult | None:
    offered = [tool["name"] for tool in session.tools if allowed(str(tool.get("name") or ""))]
    if call.name in offered:
        return None
    problem = f"Unknown tool {shorten(call.name, 80)!r}. {suggest('', offered)}"
    return mistake(session, problem, "unknown_tool")
