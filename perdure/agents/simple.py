"""The plain tool loop, with the same items and endings as NeMo Gym's simple_agent."""

from perdure.agents.agent import AgentAction
from perdure.core.reply import Reply
from perdure.core.types import Json, ToolCall
from perdure.environments.backend import ToolResult
from perdure.journal.episode import Episode
from perdure.models.finish import CUT_OFF
from perdure.models.request import extra_body
from perdure.models.wire import forces_a_call
from perdure.recipe.agent import AgentSpec
from perdure.recipe.rows import params_of, prompt_of
from perdure.recipe.schema import ModelSpec


class SimpleAgent:
    """Its state is the last turn that held a valid tool call."""

    def __init__(self, spec: AgentSpec, model: ModelSpec) -> None:
        self._spec, self._model = spec, model

    async def open(self, episode: Episode) -> AgentAction:
        return AgentAction(agent=episode.agent or {"valid_turn": 0})

    def request(self, row: Json, episode: Episode) -> Json:
        request = params_of(row)
        choice = (extra_body(self._model, request) | request).get("tool_choice")
        # This loop ends on a reply with no call, which a call that is always forced rules out.
        if episode.turns and not episode.stepwise and forces_a_call(choice):
            request["tool_choice"] = "auto"
        request["input"] = [*prompt_of(row), *episode.observation, *episode.history()]
        return request | {"tools": list(episode.tools)} if episode.tools else request

    def read(self, episode: Episode, items: tuple[Json, ...], reply: Reply) -> AgentAction:
        kinds = {item["type"] for item in items}
        calls = tuple(ToolCall(**item) for item in items if item["type"] == "function_call")
        if kinds == {"reasoning"} and reply.ending in (None, CUT_OFF):
            return AgentAction(items, termination="incomplete_reasoning")
        if reply.ending:
            return AgentAction(items, termination=reply.ending)
        if not calls:
            return AgentAction(
                items, termination="completed" if "message" in kinds else "empty_output"
            )
        if not self._spec.execute_tools:
            return AgentAction(items, termination="unexecuted_tool_calls")
        last_turn = episode.turns + 1 == self._spec.max_turns
        return AgentAction(items, calls, "max_turns" if last_turn else None)

    def observe(self, episode: Episode, call: ToolCall, result: ToolResult) -> AgentAction:
        if result.ending:
            return AgentAction(result.items(call), termination=result.ending, drop_calls=True)
        if not result.invalid:
            return AgentAction(result.items(call), agent={"valid_turn": episode.turns})
        wasted = episode.turns - episode.agent["valid_turn"]
        give_up = wasted == self._spec.max_invalid_turns and len(episode.pending) == 1
        return AgentAction(
            result.items(call), termination="invalid_tool_calls" if give_up else None
        )

    async def close(self, episode: Episode) -> None:
        """It holds nothing outside its state."""
