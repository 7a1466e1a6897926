"""The episode worker: workflows, dispatchers and every step but the model call."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from perdure.activities.activate import ExternalAgentSteps
from perdure.activities.agent import AgentSteps
from perdure.activities.call_workflow import CallWorkflows
from perdure.activities.dispatcher.window import Dispatch
from perdure.activities.host import WORKER_QUEUE
from perdure.activities.outcome import OutcomeStep
from perdure.activities.resources import ResourceSteps
from perdure.activities.tool import ToolStep
from perdure.activities.verify import VerifyStep
from perdure.agents.gateway.gateway import Gateway
from perdure.core import telemetry
from perdure.core.connections import Connections
from perdure.journal.journal import Journal
from perdure.journal.plan import Queues
from perdure.sandboxes.pools import this_machine
from perdure.workers.serving import PROMPT_HEARTBEATS, Tasks, serving
from perdure.workflows.call import CallWorkflow
from perdure.workflows.episode import EpisodeWorkflow
from perdure.workflows.messages import MACHINE_QUEUE
from perdure.workflows.run import RunWorkflow

WORKFLOWS = (EpisodeWorkflow, RunWorkflow, CallWorkflow)
CACHED_WORKFLOWS = 5000
_RUNS_AT_ONCE = 1000


def episode_activities(connections: Connections, gateway: Gateway) -> dict[str, Callable[..., Any]]:
    journal, external = gateway.journal, ExternalAgentSteps(connections, gateway)
    resources, agent = ResourceSteps(journal, connections), AgentSteps(external)
    return {
        "seed": resources.seed,
        "open_agent": agent.open,
        "activate": external.activate,
        "tool": ToolStep(journal, connections).call,
        "close_agent": agent.close,
        "verify": VerifyStep(journal, connections).verify,
        "close_resources": resources.close,
        "outcome": OutcomeStep(journal).record,
    }


@asynccontextmanager
async def episode_worker(
    temporal: Client,
    journal: Journal,
    connections: Connections,
    queues: Queues,
    slots: int,
    grace: float = 0,
) -> AsyncIterator[Tasks]:
    """When it stops, its steps have `grace` seconds to finish. Its dispatchers move at once."""
    telemetry.offer_slots(queues.episodes, slots)
    gateway = Gateway(journal, CallWorkflows(temporal, journal))
    activities = episode_activities(connections, gateway)
    on_host = [each for name, each in activities.items() if name not in ("seed", "outcome")]
    # How long an episode waits for the worker that last ran it, which may be dead. On a private
    # queue there is no other to turn to, and a time-out would only cost a busy one a replay.
    loyalty = min(slots / 12, 120) if slots > 128 else max(1, slots / 64)
    steps = Worker(
        temporal,
        task_queue=queues.episodes,
        workflows=WORKFLOWS,
        activities=list(activities.values()),
        max_concurrent_activities=slots,
        max_concurrent_local_activities=slots,
        # A workflow task lasts as long as its local activities. The SDK needs two at least.
        max_concurrent_workflow_tasks=slots + 2,
        graceful_shutdown_timeout=timedelta(seconds=grace),
        max_cached_workflows=CACHED_WORKFLOWS,
        # No user code runs in a workflow. Ours is held to the sandbox's rules by the replay tests.
        workflow_runner=UnsandboxedWorkflowRunner(),
        # This runs workflows on the event loop. They take microseconds, and a thread for each
        # costs more than they do. It also stops the SDK from taking a freeze for a deadlock.
        debug_mode=True,
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=loyalty if queues.private else 1),
        **PROMPT_HEARTBEATS,
    )
    dispatchers = Worker(
        temporal,
        task_queue=queues.dispatch,
        activities=[Dispatch(temporal, journal).dispatch],
        max_concurrent_activities=_RUNS_AT_ONCE,
        max_concurrent_activity_task_polls=1,
        **PROMPT_HEARTBEATS,
    )
    shared = serving(steps, dispatchers, grace=grace)
    if not queues.private:
        shared = _hosting(
            temporal, on_host, shared, grace, lambda: connections.sessions + len(gateway)
        )
    async with aclosing(gateway), shared as tasks:
        yield tasks


@asynccontextmanager
async def _hosting(
    temporal: Client,
    activities: list[Callable[..., Any]],
    shared: AbstractAsyncContextManager[Tasks],
    grace: float,
    held: Callable[[], int],
) -> AsyncIterator[Tasks]:
    """Add the worker's own queue, and its machine's. They outlast the others, to finish up."""
    names = [WORKER_QUEUE, MACHINE_QUEUE + this_machine()]
    workers = (
        Worker(
            temporal,
            task_queue=name,
            activities=activities,
            # No cap: a step that had to wait here would take this worker for dead.
            max_concurrent_activities=100_000,
            graceful_shutdown_timeout=timedelta(seconds=min(grace, 2)),
            **PROMPT_HEARTBEATS,
        )
        for name in names
    )
    deadline = 0.0
    async with serving(*workers, grace=min(grace, 2)) as own:
        try:
            async with shared as tasks:
                try:
                    yield tasks + own
                finally:
                    deadline = time.monotonic() + grace
        finally:
            while held() and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
