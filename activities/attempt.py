"""One attempt at a step: its heartbeat, its clock, and whether another attempt should follow."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, TypeVar

from cachetools import TTLCache
from temporalio import activity
from temporalio.exceptions import ApplicationError

from perdure.errors import Fault, Permanent, Transient, Unavailable
from perdure.log import log
from perdure.messages import Step
from perdure.text import printable, redact, shorten
from perdure.types import Failure

T = TypeVar("T")
MAX_LOST = 20
"""A step that has outlived so many workers is probably what kills them."""
_TICK = 0.5
# An outage holds up every episode alike, so it is logged once in a while, not once for each.
_just_said: TTLCache[str, bool] = TTLCache(100, ttl=10)


class OutOfTime(Exception):
    pass


@asynccontextmanager
async def heartbeat(details: Callable[[], object]) -> AsyncIterator[None]:
    """Most steps are over before the first beat, and so cost the server none."""
    timeout = activity.info().heartbeat_timeout or timedelta(seconds=5)

    async def beat() -> None:
        while True:
            await asyncio.sleep(timeout.total_seconds() / 4)
            activity.heartbeat(details())

    beating = asyncio.create_task(beat())
    try:
        yield
    finally:
        beating.cancel()


class Attempt:
    """Counts earlier faults and waits in heartbeat details, which outlive an attempt."""

    def __init__(self, step: Step) -> None:
        info = activity.info()
        earlier = info.heartbeat_details[0] if info.heartbeat_details else {}
        self._step = step
        self._faults, self._waits = earlier.get("faults", 0), earlier.get("waits", 0)
        self.retries = info.attempt - 1
        self.seconds = 0.0
        self.stalled: str | None = None

    def details(self) -> dict[str, Any]:
        return {"faults": self._faults, "waits": self._waits, "stalled": self.stalled}

    async def timed(self, work: Callable[[], Coroutine[Any, Any, T]], patience: float) -> T:
        """Do the work within the step's budget, or raise OutOfTime.

        If the episode is cancelled, the work has `patience` seconds to finish all the same.
        """
        if self.retries - self._faults - self._waits >= MAX_LOST:
            raise Permanent("worker_lost", f"{MAX_LOST} workers died or stalled during this step.")
        allowed = self._step.budget.seconds
        if allowed <= 0:
            raise OutOfTime
        task = asyncio.create_task(work())
        try:
            while not task.done():
                if self.seconds >= allowed:
                    raise OutOfTime
                await self._wait(task, min(_TICK, allowed - self.seconds))
            if task.cancelled():
                raise Transient("environment_error", "Its own code raised CancelledError.")
            return task.result()
        except asyncio.CancelledError:
            if patience and not activity.is_worker_shutdown():
                await asyncio.wait([task], timeout=patience)
                if task.done() and not task.cancelled() and not task.exception():
                    return task.result()
            raise
        finally:
            task.cancel()

    async def _wait(self, task: asyncio.Task[Any], seconds: float) -> None:
        began = time.monotonic()
        await asyncio.wait([task], timeout=seconds)
        # A far longer gap means that the process was frozen, which is not the episode's time.
        self.seconds += min(time.monotonic() - began, seconds + 2)

    def final(self, fault: Fault) -> bool:
        spent = isinstance(fault, Transient) and self._faults + 1 >= self._step.tries
        return spent or isinstance(fault, Permanent)

    def failure(self, fault: Fault) -> Failure:
        return Failure(
            step=self._step.name,
            kind=fault.kind,
            cause=shorten(printable(redact(str(fault))), 2000),
            permanent=isinstance(fault, Permanent),
            retries=self.retries,
        )

    def report(self, fault: Fault) -> ApplicationError:
        """The fault in Temporal's terms."""
        failure = self.failure(fault)
        if self.final(fault):
            log.error("step failed", kind=failure.kind, cause=failure.cause)
            return ApplicationError(failure.cause, failure, type=failure.kind, non_retryable=True)
        waiting = isinstance(fault, Unavailable)
        say = log.debug if waiting and fault.kind in _just_said else log.warning
        say(
            "step is waiting" if waiting else "step will be retried",
            kind=fault.kind,
            cause=failure.cause,
        )
        _just_said.setdefault(fault.kind, True)
        self.count(wait=waiting)
        delay = timedelta(seconds=fault.retry_after) if fault.retry_after else None
        return ApplicationError(failure.cause, type=failure.kind, next_retry_delay=delay)

    def count(self, *, wait: bool) -> None:
        self._waits += wait
        self._faults += not wait
        activity.heartbeat(self.details())
