"""What both kinds of worker share."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, TypeAlias

from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

# Steps pace their own heartbeats. Left alone, the SDK holds each back for 80% of the timeout.
PROMPT_HEARTBEATS: dict[str, Any] = {"max_heartbeat_throttle_interval": timedelta(seconds=0.5)}
_STOP_SECONDS = 3
Tasks: TypeAlias = list[asyncio.Task[None]]


def _not_said_already(record: logging.LogRecord) -> bool:
    """The SDK repeats, with a traceback, each fault that one of our steps has logged."""
    ours = getattr(record, "temporal_activity", {}).get("task_queue", "").startswith("perdure-")
    error = record.exc_info[1] if record.exc_info else None
    return not (ours and isinstance(error, ApplicationError | asyncio.CancelledError))


logging.getLogger("temporalio.activity").addFilter(_not_said_already)


@asynccontextmanager
async def serving(*workers: Worker, grace: float) -> AsyncIterator[Tasks]:
    """Run workers in the background. A task that ends early holds a worker's fatal error."""
    tasks = [asyncio.create_task(worker.run()) for worker in workers]
    try:
        yield tasks
    finally:
        stopping = [asyncio.create_task(worker.shutdown()) for worker in workers]
        # A worker that cannot reach Temporal never says goodbye, and loses nothing by that.
        await asyncio.wait(stopping, timeout=grace + _STOP_SECONDS)
