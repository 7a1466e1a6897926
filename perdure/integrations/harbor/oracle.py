"""The agent that runs a task's own solution, and calls no model."""

import json
from typing import NoReturn

from perdure.agents.agent import AgentAction
from perdure.core.types import ToolCall
from perdure.environments.backend import ToolResult
from perdure.integrations.harbor.backend import SOLVE
from perdure.journal.episode import Episode
from perdure.journal.record import OUT_OF_TIME


class OracleAgent:
    async def open(self, episode: Episode) -> AgentAction:
        if episode.calls:
            return AgentAction()
        call = ToolCall(call_id="solution", name=SOLVE, arguments="{}")
        return AgentAction(({"type": "function_call", **call.model_dump()},), (call,))

    def request(self, *_: object) -> NoReturn:
        raise AssertionError("The oracle's turn ends with its one call.")

    read = request

    def observe(self, episode: Episode, call: ToolCall, result: ToolResult) -> AgentAction:
        late = "timed_out_after" in json.loads(str(result.content))
        ending = OUT_OF_TIME if late else result.ending or "completed"
        return AgentAction(result.items(call), termination=ending)

    async def close(self, episode: Episode) -> None:
        """It holds nothing."""
