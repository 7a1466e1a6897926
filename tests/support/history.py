"""An episode's timeline, read from Temporal as its UI reads it."""

import asyncio
import json


async def timeline(temporal, workflow_id):
    """Each step's label and task queue."""
    history = await temporal.get_workflow_handle(workflow_id).fetch_history()
    return [
        (_label(scheduled, event.user_metadata.summary.data), scheduled.task_queue.name)
        for event in history.events
        if (scheduled := event.activity_task_scheduled_event_attributes).activity_id
    ]


def _label(scheduled, summary):
    return scheduled.activity_type.name + (f" · {json.loads(summary)}" if summary else "")


async def labels(temporal, workflow_id):
    return [label for label, _ in await timeline(temporal, workflow_id)]


async def eventually(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while True:
            found = condition()
            if found := await found if asyncio.iscoroutine(found) else found:
                return found
            await asyncio.sleep(0.05)
