"""What a run's episodes are doing now, which only Temporal knows."""

import asyncio
import time
from dataclasses import dataclass, replace
from typing import Any

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import Client, WorkflowHandle

from perdure.activities.causes import spelt_out
from perdure.activities.dispatcher.supervisor import workflow_id
from perdure.activities.rpc import unless_gone
from perdure.core.errors import FaultKind
from perdure.core.types import EpisodeId
from perdure.journal.files import Files
from perdure.journal.run import RunState

MOST, _OLDEST = 500, 20
"""Each episode costs a request, so only about this many are sampled, along with the oldest."""
_QUEUED_LONG = 3
_OUTAGES = (
    FaultKind.MODEL_DOWN,
    FaultKind.MODEL_BUSY,
    FaultKind.ENVIRONMENT_DOWN,
    FaultKind.WRONG_WORKER,
    FaultKind.JOURNAL_UNAVAILABLE,
)


@dataclass(frozen=True)
class InFlight:
    episode_id: str
    step: str | None
    age: float
    """The step was first scheduled this many seconds ago."""
    attempt: int = 0
    last_error: str | None = None
    waiting_for: str | None = None
    started: bool = False
    """Whether a worker has started the step."""
    worker: str | None = None


async def in_flight(temporal: Client, state: RunState) -> list[InFlight]:
    """Describe the running episodes. Those that have been longest in their step come first."""
    gate = asyncio.Semaphore(16)

    async def ask(id: EpisodeId, round: int) -> InFlight | None:
        with unless_gone():
            async with gate:
                return await _describe(temporal, state, id, round)
        return None

    running = list(state.running.items())
    sample = running[:_OLDEST] + running[_OLDEST :: len(running) // MOST + 1]
    found = await asyncio.gather(*(ask(EpisodeId(state.plan.run, *s), r) for s, r in sample))
    return sorted(filter(None, found), key=lambda episode: -episode.age)


async def explained(files: Files, episodes: list[InFlight]) -> list[InFlight]:
    """Fill in the causes that Temporal only points to, from the run's files."""
    texts = {text for e in episodes for text in (e.last_error, e.waiting_for) if text}
    whole: dict[str | None, str] = {text: await spelt_out(files, text) for text in texts}
    return [
        replace(e, last_error=whole.get(e.last_error), waiting_for=whole.get(e.waiting_for))
        for e in episodes
    ]


async def dispatcher_trouble(temporal: Client, state: RunState) -> str | None:
    """Describe the error that the run's dispatcher keeps failing with, if there is one."""
    attempts: list[PendingActivityInfo] = []
    with unless_gone():
        described = await temporal.get_workflow_handle(state.plan.run).describe()
        attempts += described.raw_description.pending_activities
    for pending in attempts:
        # A working dispatcher has a heartbeat, whatever happened to the attempt before.
        beating = pending.last_heartbeat_time.seconds > pending.last_attempt_complete_time.seconds
        if (
            pending.last_failure.application_failure_info.type
            and not beating
            and pending.attempt > 2
        ):
            return f"its dispatcher, which fails with: {pending.last_failure.message}"
    return None


def waits_for(state: RunState, episodes: list[InFlight]) -> dict[str, int]:
    """Give each thing that the run is waiting for, with the number of episodes it holds up."""
    reasons = [episode.waiting_for for episode in episodes if episode.waiting_for]
    if state.paused:
        return {"`perdure unpause`": len(state.running)}
    if not episodes and not state.over:
        return {
            _worker(state.plan.queues.episodes, model=False): state.plan.episodes
            - len(state.results)
        }
    return {reason: reasons.count(reason) for reason in dict.fromkeys(reasons)}


async def _describe(
    temporal: Client, state: RunState, id: EpisodeId, round: int
) -> InFlight | None:
    handle = temporal.get_workflow_handle(workflow_id(id, round))
    raw, queues = (await handle.describe()).raw_description, state.plan.queues
    if raw.workflow_execution_info.HasField("close_time"):
        return None
    if not raw.pending_activities:
        since = raw.pending_workflow_task.original_scheduled_time.seconds or time.time()
        age = time.time() - since
        started = raw.pending_workflow_task.HasField("started_time")
        stuck = age > _QUEUED_LONG and not started
        waiting = _worker(queues.episodes, model=False) if stuck else None
        return InFlight(str(id), None, _rounded(age), waiting_for=waiting, started=started)
    pending = raw.pending_activities[0]
    step, failure = pending.activity_type.name, pending.last_failure
    age = time.time() - await _first_scheduled(handle, pending)
    waiting = None
    if started := pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED:
        details = await temporal.data_converter.decode(pending.heartbeat_details.payloads)
        # The activity may have carried on to another step.
        waiting, step = (
            (details[0].get("stalled"), details[0].get("step", step)) if details else (None, step)
        )
    elif failure.application_failure_info.type in _OUTAGES:
        waiting = failure.message
    elif time.time() - pending.scheduled_time.seconds > _QUEUED_LONG:
        waiting = _worker(
            queues.model if step == "model" else queues.episodes, model=step == "model"
        )
    error, worker = failure.message or None, pending.last_worker_identity if started else None
    return InFlight(str(id), step, _rounded(age), pending.attempt, error, waiting, started, worker)


async def _first_scheduled(handle: WorkflowHandle[Any, Any], pending: PendingActivityInfo) -> float:
    """Give the time when the step was first scheduled. After a retry, only the history has it."""
    when = pending.scheduled_time
    if pending.attempt > 1:
        async for event in handle.fetch_history_events():
            if event.HasField("activity_task_scheduled_event_attributes"):
                when = event.event_time
    return when.ToMilliseconds() / 1000


def _worker(queue: str, *, model: bool) -> str:
    free = "a free slot and a server that answers" if model else "a free slot"
    return f"a worker on {queue} that has {free}"


def _rounded(seconds: float) -> float:
    return round(max(seconds, 0), 1)
