"""Counts the time-outs in the histories that a finished run left in its Temporal server."""

from collections import Counter
from pathlib import Path

from perdure.workers.connection import connected
from perdure.workers.location import Location


async def count_timeouts(home: Path, episodes: list[str]) -> dict[str, int]:
    """A history keeps only an activity's last failure, so an activity counts at most once."""
    found = Counter(activity_timeouts=0, workflow_task_timeouts=0)
    async with connected(Location.find(home=home)) as (client, _):
        for episode in episodes:
            async for event in client.get_workflow_handle(episode).fetch_history_events():
                failure = event.activity_task_started_event_attributes.last_failure
                found.update(
                    activity_timeouts=failure.HasField("timeout_failure_info")
                    or event.HasField("activity_task_timed_out_event_attributes"),
                    workflow_task_timeouts=event.HasField(
                        "workflow_task_timed_out_event_attributes"
                    ),
                )
    return dict(found)
