"""One tool call."""

from temporalio import activity

from perdure.activities.perform import Context, perform
from perdure.activities.resources import EnvironmentSteps
from perdure.journal.delta import diff
from perdure.journal.episode import Record
from perdure.messages import Progress, Step


class ToolStep(EnvironmentSteps):
    @activity.defn(name="tool")
    async def call(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._call)

    async def _call(self, context: Context) -> Record:
        episode = context.episode
        call = episode.pending[0]
        result = await self.resources(context).call(context.session, call)
        move = context.agent.observe(episode, call, result)
        return context.record(**vars(move), environment=diff(episode.environment, result.state))
