"""One attempt at a step: its heartbeat, its clock, and whether another attempt should follow."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError

from perdure.activities.host import WORKER_QUEUE
from perdure.core import telemetry
from perdure.core.errors import Exhausted, Fault, FaultKind, Permanent, Transient, Unavailable
from perdure.core.log import log, said_lately
from perdure.core.text import printable, redact, shorten
from perdure.core.types import Failure
from perdure.journal.files import digest_of
from perdure.workflows.messages import RetryCounts, Step

T = TypeVar("T")
MAX_LOST = 20
"""A step that has outlived so many workers is probably what kills them."""
_TICK = 0.5


class OutOfTime(Exception):
    pass


@contextmanager
def heartbeat(details: Callable[[], object]) -> Iterator[None]:
    """Most steps are over before the first beat, and so cost the server none."""
    timeout = activity.info().heartbeat_timeout or timedelta(seconds=5)
    later = partial(asyncio.get_running_loop().call_later, timeout.total_seconds() / 4)
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        activity.heartbeat(details())
        timer = later(beat)

    timer = later(beat)
    try:
        yield
    finally:
        timer.cancel()


def worker_is_stopping() -> bool:
    """Whether this activity was cancelled because its worker's grace time is up."""
    return bool((why := activity.cancellation_details()) and why.worker_shutdown)


class Attempt:
    """Counts earlier faults and waits in heartbeat details, which outlive an attempt."""

    def __init__(self, step: Step, waited: Callable[[], float] = float) -> None:
        """`waited` is a clock that runs while the step waits for what is timed elsewhere."""
        self._waited = waited
        info = activity.info()
        earlier = info.heartbeat_details[0] if info.heartbeat_details else vars(step.setbacks)
        self._step = step
        self._faults, self._waits = earlier["faults"], earlier["waits"]
        # A local attempt leaves only a count, so its fault is taken to be like the next.
        self._last: str | None = earlier.get("last")
        self._alike: int = earlier.get("alike", self._faults)
        self.local = info.is_local
        self.retries = info.attempt - 1 + step.setbacks.faults + step.setbacks.waits
        self.maybe_repeat = bool(self.retries or step.setbacks.unheard)
        self.crashes = self.retries - self._faults - self._waits
        self.seconds = 0.0
        self._recorded: float | None = None
        self.stalled: str | None = None

    def unrecorded(self) -> tuple[float, int, int]:
        """Give the seconds, retries and crashes that no record of this attempt has counted."""
        if self._recorded is not None:
            return self.seconds - self._recorded, 0, 0
        return self.seconds, self.retries, max(self.crashes, int(self._step.setbacks.unheard))

    def settle(self) -> None:
        self._recorded = self.seconds

    def details(self) -> dict[str, Any]:
        counts = {"faults": self._faults, "waits": self._waits, "alike": self._alike}
        return counts | {"last": self._last, "stalled": self.stalled}

    def in_a_row(self, fault: Fault) -> int:
        """How many tries have ended like this one, with no other fault between."""
        return self._alike + 1 if self._last in (None, _sort(fault)) else 1

    @property
    def left_to_queue(self) -> bool:
        """A local step lands wherever its workflow is: on a draining worker, or the wrong one."""
        elsewhere = self._step.host not in (None, WORKER_QUEUE)
        return self.local and (self._step.taken_over or elsewhere or activity.is_worker_shutdown())

    async def timed(self, work: Callable[[], Coroutine[Any, Any, T]], patience: float) -> T:
        """Do the work within the step's budget, or raise OutOfTime.

        If the episode is cancelled, the work has `patience` seconds to finish all the same.
        """
        if self.crashes >= MAX_LOST:
            raise Permanent(
                FaultKind.WORKER_LOST, f"{MAX_LOST} workers died or stalled during this step."
            )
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
                raise Transient(FaultKind.ENVIRONMENT_ERROR, "Its own code raised CancelledError.")
            return task.result()
        except asyncio.CancelledError:
            if patience and not worker_is_stopping():
                await asyncio.wait([task], timeout=patience)
                if task.done() and not task.cancelled() and not task.exception():
                    return task.result()
            raise
        finally:
            task.cancel()

    async def _wait(self, task: asyncio.Task[Any], seconds: float) -> None:
        began, waited = time.monotonic(), self._waited()
        await asyncio.wait([task], timeout=max(seconds, 0.01))
        own = time.monotonic() - began - max(self._waited() - waited, 0)
        # A far longer gap means that the process was frozen, which is not the episode's time.
        self.seconds += min(max(own, 0), seconds + 2)

    def final(self, fault: Fault) -> bool:
        spent = isinstance(fault, Transient) and self._faults + 1 >= self._step.tries
        return spent or isinstance(fault, Permanent | Exhausted)

    def failure(self, fault: Fault) -> Failure:
        return Failure(
            step=self._step.name,
            kind=fault.kind,
            cause=shorten(printable(redact(str(fault))), 2000),
            permanent=isinstance(fault, Permanent),
            retries=self.retries,
            logs=digest_of(fault.logs) if fault.logs else None,
        )

    def report(self, fault: Fault) -> ApplicationError:
        """The fault in Temporal's terms."""
        failure = self.failure(fault)
        telemetry.FAULTS.labels(failure.step, failure.kind).inc()
        if self.final(fault):
            log.error("step failed", kind=failure.kind, cause=failure.cause)
            return ApplicationError(failure.cause, failure, type=failure.kind, non_retryable=True)
        waiting = isinstance(fault, Unavailable)
        say = log.debug if waiting and said_lately(fault.kind) else log.warning
        say(
            "step is waiting" if waiting else "step will be retried",
            kind=fault.kind,
            cause=failure.cause,
        )
        if not waiting:
            self._alike, self._last = self.in_a_row(fault), _sort(fault)
        self.count(wait=waiting)
        delay = timedelta(seconds=fault.retry_after) if fault.retry_after else None
        setbacks = RetryCounts(faults=self._faults, waits=self._waits)
        return ApplicationError(failure.cause, setbacks, type=failure.kind, next_retry_delay=delay)

    def count(self, *, wait: bool) -> None:
        if wait:
            self._waits += 1
        else:
            self._faults += 1
        activity.heartbeat(self.details())


def _sort(fault: Fault) -> str:
    return f"{type(fault).__name__} {fault.kind}"
