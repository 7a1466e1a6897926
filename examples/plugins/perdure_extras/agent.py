"""An agent that asks the model to check its work once before it stops."""

from typing import Any

import perdure


class CarefulAgent(perdure.StepAgent):
    class Options(perdure.Options):
        reminder: str = "Check your work, and then give your final answer."

    def read(
        self, episode: perdure.EpisodeState, items: tuple[dict[str, Any], ...], reply: perdure.Reply
    ) -> perdure.AgentAction:
        if reply.ending:
            return perdure.AgentAction(items, termination=reply.ending)
        if calls := perdure.ToolCall.all_in(items):
            return perdure.AgentAction(items, calls)
        if episode.agent.state.get("reminded"):
            return perdure.AgentAction(items, termination="completed")
        reminder = {"type": "message", "role": "user", "content": self.options.reminder}
        return perdure.AgentAction((*items, reminder), state={"reminded": True})
