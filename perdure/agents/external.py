"""The seam between steps and an agent that owns its loop."""

import socket
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, Protocol, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from perdure.agents.agent import AgentAction, AgentPlugin
from perdure.core.errors import Fault
from perdure.core.plugins import MAY_CHANGE, Options
from perdure.core.types import Json, ToolCall
from perdure.core.urls import check_address, check_gateway_url
from perdure.environments.backend import EnvironmentBackend, Session, ToolResult
from perdure.journal.episode import Episode
from perdure.journal.plan import Plan
from perdure.recipe.rows import params_of, prompt_of
from perdure.recipe.values import as_word

Address = Annotated[str, BeforeValidator(as_word), AfterValidator(check_address)]
GatewayUrl = Annotated[str, AfterValidator(check_gateway_url)]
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


class AgentProcess(Protocol):
    """Made anew for each step. Methods raise `Fault`."""

    async def socket(self) -> socket.socket:
        """A new one, whose loopback is the agent's."""

    async def open(self, access: Access) -> Json:
        """Its state. With `hands_on`, it changes the environment by other ways than tools."""

    async def reattach(self) -> None:
        """In a worker that did not open it. Raises AGENT_LOST unless its turn can go on."""

    async def run(self, access: Access) -> Exit:
        """Begin its turn unless it has begun, and wait for the end."""

    async def stop(self, *, services: bool) -> None: ...

    async def collect_logs(self) -> tuple[Json, bytes | None]:
        """Once it has stopped: more state, and an archive of logs."""


class ExternalAgent(AgentPlugin):
    """An agent that owns its loop, and calls the gateway for the model and the tools."""

    class Options(Options):
        gateway: Annotated[Address | None, MAY_CHANGE] = None
        gateway_url: Annotated[GatewayUrl | None, MAY_CHANGE] = None

        @property
        def address(self) -> str | None:
            """Where the gateway listens, if all episodes share one."""
            return self.gateway

        @model_validator(mode="after")
        def _url_leads_somewhere(self) -> Self:
            if self.gateway_url and not self.address:
                raise ValueError(
                    "gateway_url has to lead somewhere. Set `gateway` to that HOST:PORT"
                )
            return self

    options: Options

    @abstractmethod
    def process(
        self, plan: Plan, episode: Episode, session: Session, backend: EnvironmentBackend
    ) -> AgentProcess:
        """Give a handle on the episode's agent, whether or not that has been started."""

    async def release(self, plan: Plan, episode: Episode) -> None:
        """Remove all that the agent has left on the worker's machine."""

    def observe(self, episode: Episode, call: ToolCall, result: ToolResult) -> AgentAction:
        state = episode.agent | {"invalid": len(episode.items)} if result.invalid else None
        return AgentAction(result.items(call), termination=result.ending, agent=state)


def request_for(session: Session) -> Json:
    """The task as the agent may see it, with none of the verifier's fields."""
    row = session.row
    params = params_of(row) | {"input": [*prompt_of(row), *session.observation]}
    if not session.observation:
        params["input"] = params_of(row).get("input", [])
    return params | ({"tools": list(session.tools)} if session.tools else {})
