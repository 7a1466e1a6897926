"""Closing an episode's resources, and the last record, which makes its outcome final."""

from typing import ClassVar, cast

from perdure.activities.step import Step
from perdure.agents.agent import agent_of
from perdure.agents.external import ExternalAgent
from perdure.core.errors import Fault
from perdure.core.log import log
from perdure.journal.record import Ended, Record, ResourcesClosed


class Closing(Step):
    closes: ClassVar[str]

    def left_open(self, fault: Fault) -> str | None:
        """Trouble in closing is reported once its attempts are spent, and never costs a score."""
        if not (report := self.attempt.report(fault)).final:
            return None
        what = f"{self.closes}: {report.failure.cause}"
        log.error("may be left open", cause=what)
        return what


class CloseResources(Closing):
    name, closes = "close_resources", "the resources"

    async def work(self) -> Record:
        try:
            if self.plan.traits.agent.external and not self.episode.branch:
                agent = cast(ExternalAgent, agent_of(self.plan.recipe, self.plan.prompt))
                await agent.release(self.plan, self.episode)
        finally:
            await self.backend.close(self.session)
        return ResourcesClosed(failure=self.failure)

    def on_fault(self, fault: Fault) -> Record | None:
        what = self.left_open(fault)
        return ResourcesClosed(failure=self.failure, left_open=what) if what else None


class RecordOutcome(Step):
    name = "outcome"

    async def work(self) -> Record:
        return Ended(round=self.round, failure=self.failure, amended=self.plan.amended)
