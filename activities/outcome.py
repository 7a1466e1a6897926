"""The last record, which makes the outcome final."""

from temporalio import activity

from perdure.activities.perform import Context, perform
from perdure.journal.journal import Journal
from perdure.journal.record import Ended, Record
from perdure.workflows.messages import Progress, Step


class OutcomeStep:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    @activity.defn(name="outcome")
    async def record(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._record)

    async def _record(self, context: Context) -> Record:
        return Ended(
            round=context.step.round, failure=context.step.failure, amended=context.plan.amended
        )
