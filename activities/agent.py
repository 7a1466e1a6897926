"""Opening and closing the agent's session."""

from temporalio import activity

from perdure.activities.activate import ExternalAgentSteps
from perdure.activities.perform import Context, perform
from perdure.journal.record import Record
from perdure.workflows.messages import Progress, Step


class AgentSteps:
    def __init__(self, detached: ExternalAgentSteps) -> None:
        self.journal, self._detached = detached.journal, detached

    @activity.defn(name="open_agent")
    async def open(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._open, on_fault=self._detached.record_loss)

    @activity.defn(name="close_agent")
    async def close(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._close)

    async def _open(self, context: Context) -> Record:
        if context.plan.traits.agent.external:
            return await self._detached.open(context)
        return context.record(**vars(await context.agent.open(context.episode)))

    async def _close(self, context: Context) -> Record:
        if context.plan.traits.agent.external:
            return await self._detached.close(context)
        return context.record()
