"""Opening and closing the agent's session."""

from temporalio import activity

from perdure.activities.activate import ExternalAgentSteps
from perdure.activities.perform import Context, perform
from perdure.core.plugins import returned
from perdure.journal.record import AgentAction, AgentOpened, Record
from perdure.workflows.messages import Progress, Step


class AgentSteps:
    def __init__(self, external: ExternalAgentSteps) -> None:
        self.journal, self._external = external.journal, external

    @activity.defn(name="open_agent")
    async def open(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._open, on_fault=self._external.record_loss)

    @activity.defn(name="close_agent")
    async def close(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._close)

    async def _open(self, context: Context) -> Record:
        if context.plan.traits.agent.external:
            return await self._external.open(context)
        return AgentOpened(
            action=returned(await context.agent.open(context.episode), AgentAction, "open")
        )

    async def _close(self, context: Context) -> Record:
        if context.plan.traits.agent.external:
            return await self._external.close(context)
        return context.closed()
