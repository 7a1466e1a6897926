"""The seam between steps and an agent that owns its loop."""

import socket
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, Protocol

from perdure.agents.agent import AgentAction
from perdure.core.errors import Fault
from perdure.core.types import Json, ToolCall
from perdure.environments.backend import Session, ToolResult
from perdure.journal.episode import Episode
from perdure.recipe.rows import params_of, prompt_of

AGENT_LOST = "agent_lost"
NOT_STARTED = "agent_not_started"
"""An error exit is this failure if the agent never asked for anything."""


class Access(NamedTuple):
    """How the agent reaches its gateway."""

    url: str
    token: str


@dataclass(frozen=True)
class Exit:
    said: str
    termination: str = "completed"
    failed: bool = False
    killed: bool = False
    fault: Fault | None = None
    """What its failure is, if the gateway was not the cause and nor was the agent's own choice."""
    state: Json = field(default_factory=dict)


class ExternalAgent(Protocol):
    """Made anew for each step. Methods raise `Fault`."""

    async def socket(self) -> socket.socket:
        """A new one, whose loopback is the agent's."""

    async def open(self, access: Access) -> Json:
        """Its state. With `hands_on`, it changes the environment by other ways than tools."""

    async def reattach(self) -> None:
        """In a worker that did not open it. Raises AGENT_LOST unless its turn can go on."""

    async def play(self, access: Access) -> Exit:
        """Begin its turn unless it has begun, and wait for the end."""

    async def stop(self, *, services: bool) -> None: ...

    async def evidence(self) -> tuple[Json, bytes | None]:
        """Once it has stopped: more state, and an archive of logs."""

    async def release(self) -> None:
        """Remove all that it has left on the worker's machine."""


class DetachedAgent:
    """What the tool step needs of such an agent. Its results go back as they are."""

    def observe(self, episode: Episode, call: ToolCall, result: ToolResult) -> AgentAction:
        state = episode.agent | {"invalid": len(episode.items)} if result.invalid else None
        return AgentAction(result.items(call), termination=result.ending, agent=state)

    def request(self, *_: object) -> NoReturn:
        raise AssertionError("Its harness and the gateway do this.")

    open = read = close = request


def request_for(session: Session) -> Json:
    """The task as the agent may see it, with none of the verifier's fields."""
    row = session.row
    params = params_of(row) | {"input": [*prompt_of(row), *session.observation]}
    if not session.observation:
        params["input"] = params_of(row).get("input", [])
    return params | ({"tools": list(session.tools)} if session.tools else {})
