"""The loop for an environment that judges every reply, as NeMo Gym's gymnasium_agent runs it."""

import json

from perdure.agents.agent import AgentAction
from perdure.agents.simple import SimpleAgent
from perdure.core.reply import Reply
from perdure.core.types import Json, ToolCall
from perdure.environments.backend import ToolResult
from perdure.journal.episode import Episode
from perdure.models.finish import FILTERED, OVERFLOW

MAX_TURNS = 10


class StepwiseAgent(SimpleAgent):
    """Each whole reply is one call to the environment, which also says when to stop."""

    def read(self, episode: Episode, items: tuple[Json, ...], reply: Reply) -> AgentAction:
        cut_call = reply.details["incomplete_details"] and any(
            i["type"] == "function_call" for i in items
        )
        if cut_call or reply.ending in (FILTERED, OVERFLOW):
            return AgentAction(items, termination=reply.ending)
        turn, whole = episode.turns + 1, json.dumps(reply.details | {"output": items})
        step = ToolCall(call_id=f"step_{turn}", name="step", arguments=whole)
        last_turn = turn >= (self._spec.max_turns or MAX_TURNS)
        return AgentAction(items, (step,), "max_turns" if last_turn else None)

    def observe(self, episode: Episode, call: ToolCall, result: ToolResult) -> AgentAction:
        return AgentAction(result.items(call), termination=result.ending)
