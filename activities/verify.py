"""Scoring the episode."""

from perdure.activities.step import Step
from perdure.core.errors import Fault
from perdure.core.types import Response
from perdure.environments.backend import Logged
from perdure.environments.verdicts import as_verdict
from perdure.journal.record import Record, Verified
from perdure.results.rollout import response_of


class Verify(Step):
    name = "verify"

    async def work(self) -> Record:
        response = Response(response_of(self.plan, self.row, self.episode))
        verdict = await self.backend.verify(self.session, response)
        logs = await self.files.put(verdict.logs) if isinstance(verdict, Logged) else None
        return Verified(verdict=as_verdict(verdict), logs=logs)

    def on_fault(self, fault: Fault) -> Record | None:
        return self.if_state_lost(fault)
