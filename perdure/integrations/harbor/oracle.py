"""The agent that runs a task's own solution, and calls no model."""

import json

from perdure.agents.agent import AgentPlugin
from perdure.core.traits import AgentTraits
from perdure.core.types import ToolCall
from perdure.environments.backend import EnvironmentBackend, ToolResult
from perdure.integrations.harbor.backend import SOLVE, require_task_folders
from perdure.journal.episode import EpisodeState
from perdure.journal.record import OUT_OF_TIME, AgentAction


class OracleAgent(AgentPlugin):
    traits = AgentTraits(calls_model=False)

    def check(self, backend: EnvironmentBackend) -> None:
        require_task_folders(backend, "oracle")

    async def open(self, episode: EpisodeState) -> AgentAction:
        if episode.transcript.calls:
            return AgentAction()
        call = ToolCall(call_id="solution", name=SOLVE, arguments="{}")
        return AgentAction(({"type": "function_call", **call.model_dump()},), (call,))

    def observe(self, episode: EpisodeState, call: ToolCall, result: ToolResult) -> AgentAction:
        late = "timed_out_after" in json.loads(str(result.content))
        ending = OUT_OF_TIME if late else result.ending or "completed"
        return AgentAction(result.items(call), termination=ending)
