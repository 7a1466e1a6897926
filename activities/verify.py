"""Scoring the episode."""

from temporalio import activity

from perdure.activities.perform import Context, perform
from perdure.activities.resources import EnvironmentSteps
from perdure.core.types import Response
from perdure.environments.backend import Logged
from perdure.environments.verdicts import as_verdict
from perdure.journal.record import Record, Verified
from perdure.results.rollout import response_of
from perdure.workflows.messages import Progress, Step


class VerifyStep(EnvironmentSteps):
    @activity.defn(name="verify")
    async def verify(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._verify, on_fault=self.record_loss)

    async def _verify(self, context: Context) -> Record:
        response = Response(response_of(context.plan, context.row, context.episode))
        verdict = await self.backend(context).verify(context.session, response)
        logs = await context.files.put(verdict.logs) if isinstance(verdict, Logged) else None
        plain = as_verdict(verdict)
        return Verified(verdict=plain, logs=logs)
