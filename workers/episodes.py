"""The episode worker: workflows, dispatchers and every step but the model call."""

from contextlib import AbstractAsyncContextManager
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from perdure import telemetry
from perdure.activities.agent import AgentSteps
from perdure.activities.dispatch import Dispatch
from perdure.activities.outcome import OutcomeStep
from perdure.activities.resources import ResourceSteps
from perdure.activities.tool import ToolStep
from perdure.activities.verify import VerifyStep
from perdure.environments.catalog import Catalog
from perdure.journal.journal import Journal
from perdure.journal.plan import Queues
from perdure.workers.serving import PROMPT_HEARTBEATS, Tasks, serving
from perdure.workflows.episode import EpisodeWorkflow
from perdure.workflows.run import RunWorkflow

WORKFLOWS = (EpisodeWorkflow, RunWorkflow)
CACHED_WORKFLOWS = 5000
_RUNS_AT_ONCE = 1000


def episode_worker(
    temporal: Client,
    journal: Journal,
    catalog: Catalog,
    queues: Queues,
    slots: int,
    grace: float = 0,
) -> AbstractAsyncContextManager[Tasks]:
    """When it stops, its steps have `grace` seconds to finish. Its dispatchers move at once."""
    telemetry.offer_slots(queues.episodes, slots)
    resources, agent = ResourceSteps(journal, catalog), AgentSteps(journal)
    # How long an episode waits for the worker that last ran it, which may be dead. On a private
    # queue there is no other to turn to, and a time-out would only cost a busy one a replay.
    loyalty = min(slots / 12, 120) if slots > 128 else max(1, slots / 64)
    steps = Worker(
        temporal,
        task_queue=queues.episodes,
        workflows=WORKFLOWS,
        activities=[
            resources.seed,
            agent.open,
            ToolStep(journal, catalog).call,
            agent.close,
            VerifyStep(journal, catalog).verify,
            resources.close,
            OutcomeStep(journal).record,
        ],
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
    return serving(steps, dispatchers, grace=grace)
