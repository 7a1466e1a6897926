"""A run: one dispatcher, kept alive until no episode is left to start or wait for.

The episodes are top-level workflows and the run's state is in the journal, so this history
stays a few events long whatever the size of the dataset.
"""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, is_cancelled_exception

with workflow.unsafe.imports_passed_through():
    from perdure.workflows.messages import DISPATCH, MAX_HISTORY, RUN_WORKFLOW, WAKE, Job


@workflow.defn(name=RUN_WORKFLOW)
class RunWorkflow:
    @workflow.init
    def __init__(self, job: Job) -> None:
        self.job, self.work = job, True

    @workflow.run
    async def run(self, job: Job) -> str:
        tally = ""
        while self.work:
            self.work = False
            try:
                tally = await self.dispatch(job)
            except (ActivityError, asyncio.CancelledError) as error:
                if not is_cancelled_exception(error):
                    raise
                await self.dispatch(job.model_copy(update={"cancel": True}))
                raise
        return tally

    async def dispatch(self, job: Job) -> str:
        tally: str = await workflow.execute_activity(
            DISPATCH,
            job,
            task_queue=job.queue,
            start_to_close_timeout=timedelta(days=30),
            heartbeat_timeout=timedelta(seconds=job.heartbeat),
            retry_policy=RetryPolicy(
                timedelta(seconds=0.25), maximum_interval=timedelta(seconds=2)
            ),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            summary="cancel the episodes" if job.cancel else "keep the window of episodes full",
        )
        return tally

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        """The log has a new command, which a dispatcher that is just finishing may have missed."""
        self.work = True
        # Temporal limits an execution's signals. The next dispatcher takes over from the log.
        long = workflow.info().get_current_history_length() > MAX_HISTORY
        if long and workflow.cancellation_reason() is None:
            workflow.continue_as_new(self.job)
