"""How a step becomes an activity: on its queue, or first locally or on one worker's own queue."""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    FailureError,
    TimeoutError,
    TimeoutType,
    is_cancelled_exception,
)

with workflow.unsafe.imports_passed_through():
    from perdure.workflows.messages import MACHINE_QUEUE, Progress, RetryCounts, Start, Step
    from perdure.workflows.policies import POLICIES, priority
    from perdure.workflows.timeline import label

_SLACK = 300
"""Seconds past its budget that Temporal gives a step. The step enforces the budget itself."""
_LONGEST_LOCAL = 1800
"""By default Temporal ends a workflow task after so long. A step that may last longer is queued."""
_FIRST_TASK = 3
"""The length of a new history, if its first workflow task was started only once."""
_UNCLAIMED = TimeoutType.SCHEDULE_TO_START
_ONCE = RetryPolicy(maximum_attempts=1)


class Scheduler:
    """A local activity is the quick path alone. Retries, waits and lost workers are the queue's."""

    def __init__(self, start: Start) -> None:
        self._start = start
        self._taken_over = workflow.info().get_current_history_length() > _FIRST_TASK
        self._gone: set[str] = set()

    async def run(self, step: Step, at: Progress) -> Progress:
        hosts = [host for host in self._hosts(step, at) if host and host not in self._gone]
        step = step.model_copy(update={"host": next(iter(hosts), None)})
        if self._start.local and step.name != "model" and step.budget.seconds <= _LONGEST_LOCAL:
            try:
                return await self._locally(step, at)
            except FailureError as error:
                step = step.model_copy(update={"setbacks": _setbacks(error)})
            if cancelled() and step.budget.limit != "cleanup":
                raise asyncio.CancelledError
        for host in hosts:
            try:
                return await self._queued(step.model_copy(update={"host": host}), at)
            except ActivityError as error:
                if not (isinstance(error.cause, TimeoutError) and error.cause.type == _UNCLAIMED):
                    raise
            # A process never comes back. A machine may.
            if not host.startswith(MACHINE_QUEUE):
                self._gone.add(host)
            step = step.model_copy(update={"host": None, "setbacks": RetryCounts(unheard=True)})
        return await self._queued(step, at)

    def _hosts(self, step: Step, at: Progress) -> tuple[str | None, ...]:
        """The queues to try before the shared one."""
        match step.name:
            case "open_agent" if self._start.agent_beside:
                return (at.host,)
            case "activate" | "close_agent":
                return at.agent_hosts
            case "tool" | "verify":
                return (at.host,)
            case "close_resources":
                return tuple(dict.fromkeys((at.host, *at.agent_hosts[-1:])))
        return ()

    async def _locally(self, step: Step, at: Progress) -> Progress:
        # Safe to differ on replay: a local activity's input is not in the history.
        self._taken_over |= workflow.unsafe.is_replaying()
        progress: Progress = await workflow.execute_local_activity(
            step.name,
            step.model_copy(update={"taken_over": True}) if self._taken_over else step,
            result_type=Progress,
            start_to_close_timeout=_time_limit(step),
            retry_policy=_ONCE,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            summary=label(step.name, at),
        )
        return progress

    async def _queued(self, step: Step, at: Progress) -> Progress:
        start = self._start
        shared = start.queues.model if step.name == "model" else start.queues.episodes
        self._taken_over = workflow.unsafe.is_replaying()
        progress: Progress = await workflow.execute_activity(
            step.name,
            step,
            result_type=Progress,
            task_queue=step.host or shared,
            schedule_to_start_timeout=self._patience(step) if step.host else None,
            start_to_close_timeout=_time_limit(step),
            heartbeat_timeout=timedelta(seconds=start.heartbeat),
            retry_policy=POLICIES[step.name].retry,
            # Closing must not begin while the step that it follows is still at work.
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            summary=label(step.name, at),
            priority=priority(step.name, start.episode.partition(".")[0], at),
        )
        return progress

    def _patience(self, step: Step) -> timedelta:
        """A host's queue always has room, so a step waits there only if its workers have gone."""
        start = self._start
        if not (step.host or "").startswith(MACHINE_QUEUE):
            return timedelta(seconds=2 * start.heartbeat)
        closing = step.budget.seconds if step.budget.limit == "cleanup" else start.limits.machine
        return timedelta(seconds=min(start.limits.machine, closing))


def cancelled() -> bool:
    return workflow.cancellation_reason() is not None


def cause_of(error: BaseException) -> BaseException | None:
    return error.cause if isinstance(error, ActivityError) else error


def _time_limit(step: Step) -> timedelta:
    return timedelta(seconds=max(step.budget.seconds, 0) + _SLACK)


def _setbacks(error: FailureError) -> RetryCounts:
    """What a local attempt has cost the step. Raises the error if no attempt may follow."""
    cause = cause_of(error)
    if is_cancelled_exception(error) and cancelled():
        raise error
    if not (isinstance(cause, ApplicationError) and cause.details):
        return RetryCounts(waits=1)
    if cause.non_retryable:
        raise error
    return RetryCounts.model_validate(cause.details[0])
