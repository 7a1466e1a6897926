"""The seam between steps and any kind of environment: Python, a remote server, a sandbox."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, TypeAlias

from perdure.core.connections import Connections
from perdure.core.errors import Fault, FaultKind, suggest
from perdure.core.plugins import Options, Plugin
from perdure.core.text import shorten
from perdure.core.traits import EnvironmentTraits
from perdure.core.types import EpisodeId, Json, Response, StepName, Task, ToolCall, Verdict
from perdure.journal.episode import EpisodeState
from perdure.journal.files import Files, digest_of
from perdure.journal.inputs import row_for_server
from perdure.journal.journal import Journal
from perdure.journal.keyless import cut_and_logged
from perdure.journal.plan import Plan, Row
from perdure.journal.run import Result, RunState
from perdure.recipe.schema import Recipe
from perdure.sandboxes.sandbox import Workspace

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
    salt: str = ""
    """A secret of the run's, from which names are made that no other run or agent can guess."""
    prompt: Json = field(default_factory=dict)
    """The fields of the agent's prompt, if it has one."""


@dataclass(frozen=True)
class SeedResult:
    content: Content | None
    """What the model is told after the row's prompt, if anything."""
    state: Json
    """What later steps find in `session.state`."""
    unlabelled: bool = False
    """The seed may have made something that only its state, not the episode's id, leads back to."""
    stepwise: bool = False
    """The environment takes each whole reply of the model as one call."""
    machine: str | None = None
    """The one machine that can go on with this session."""
    agent_limit: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "content", cut_and_logged(self.content))


@dataclass(frozen=True)
class ToolResult:
    content: Content | None
    state: Json
    invalid: bool = False
    """The call named no tool or did not fit its schema, so nothing ran."""
    error: str | None = None
    """The kind of mistake that the agent made."""
    cause: str | None = None
    """The user is told this, if a broken tool or too short a limit would look like that mistake."""
    turn: tuple[Json, ...] | None = None
    """A stepwise environment answers a reply with these items."""
    ending: str | None = None
    """The termination, if this call has ended the agent's part."""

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


class EnvironmentBackend(Plugin):
    """Runs one kind of environment. It is made anew for each step, and holds nothing itself.

    Methods raise `Fault` when the step cannot be done. A model's mistake is a result, not a fault.
    """

    tools: tuple[Json, ...] = ()
    """The tools that are offered when the row has none of its own."""
    traits = EnvironmentTraits()
    dataset_format: ClassVar[str | None] = None
    """The only format that its tasks come in, if there is one."""
    sections: ClassVar[Mapping[str, type[Options]]] = {}
    """The top-level sections that it adds to a recipe."""

    def __init__(self, recipe: Recipe, connections: Connections) -> None:
        self.recipe, self.connections = recipe, connections
        self.options = recipe.environment.options(self.Options)

    @abstractmethod
    async def seed(self, session: Session) -> SeedResult:
        """Set up the episode's resources. An earlier attempt may have done so already."""

    @abstractmethod
    async def call(self, session: Session, call: ToolCall) -> ToolResult:
        """Run one tool call. Every attempt at it has the same `session.position`."""

    @abstractmethod
    async def verify(self, session: Session, response: Response) -> float | Verdict:
        """Score the episode."""

    async def close(self, session: Session) -> None:
        """Release the resources. This may be called twice, and after a seed that never finished."""

    def state_lost(self, session: Session, step: StepName, fault: Fault) -> bool:
        """Say whether, after this fault, the step may be tried again only in a rebuilt session."""
        return fault.kind == FaultKind.SESSION_LOST

    def wrecked(self, session: Session) -> ToolResult | None:
        """Give the result of a call that has cost every session its state, if that is an ending."""
        return None

    def workspace(self, session: Session) -> Workspace:
        """Give the episode's sandbox. A backend with the trait `lends_sandbox` has to."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise BadInput, before the run, if the recipe does not suit this environment."""

    def check_row(self, row: Json) -> None:
        """Raise ValueError, naming the field, for a row that cannot be run."""

    async def reach(self) -> None:
        """Raise BadInput, before the run, unless this process can use the servers that it needs."""

    def files_of(self, row: Json) -> Iterable[str]:
        """List the digests of the run's files that a row refers to, which a fork has to copy."""
        return ()

    def question_of(self, row: Json) -> object:
        """Give what the model is asked beyond the row's prompt, which `rescore` may not change."""
        return None

    @classmethod
    def summarize(cls, results: Sequence[Result]) -> Json:
        """Give more figures for the run's summary, if it has the trait `summarizes`."""
        return {}

    async def metrics(self, journal: Journal, state: RunState, rollouts: Path) -> dict[str, Json]:
        """Give a finished run's metrics, by the name of each group, in place of Perdure's own."""
        return {}


def backend_of(recipe: Recipe, connections: Connections) -> EnvironmentBackend:
    backend: EnvironmentBackend = recipe.environment.plugin()(recipe, connections)
    return backend


def session_of(
    plan: Plan, row: Row, at: EpisodeState, files: Files, maybe_repeat: bool = False
) -> Session:
    sent = row_for_server(plan, row, at.id.repeat)
    prompt = plan.prompt.fields if plan.prompt else {}
    rest = (
        at.environment.state,
        files,
        sent,
        at.transcript.observation,
        maybe_repeat,
        plan.salt,
        prompt,
    )
    return Session(at.id, at.position, Task(row.fields), at.transcript.tools or (), *rest)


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
