"""One attempt at a step: its clock, and whether another attempt should follow a fault."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from perdure.activities.limits import POLICIES
from perdure.core.errors import Exhausted, Fault, FaultKind, Permanent, Transient, Unavailable
from perdure.core.text import printable, redact, shorten
from perdure.core.types import Failure, StepName
from perdure.journal.files import digest_of
from perdure.workflows.messages import Attempts, FaultReport

T = TypeVar("T")
MAX_LOST = 20
"""A step that has outlived so many workers is probably what kills them."""
FIRST = Attempts()
_TICK = 2


class OutOfTime(Exception):
    pass


@dataclass
class Attempt:
    step: StepName
    earlier: Attempts = FIRST
    seconds: float = 0
    stalled: str | None = None
    """The work is done, and its record cannot be written for this reason."""
    hurry: bool = False
    """The worker is stopping, so work that is cancelled gets no time to finish."""

    @property
    def maybe_repeat(self) -> bool:
        return bool(self.earlier.count or self.earlier.unheard)

    @property
    def tries(self) -> int:
        return POLICIES[self.step].tries

    def in_a_row(self, fault: Fault) -> int:
        """Count the attempts that have ended like this one, with no other fault between."""
        return self.earlier.in_a_row(_sort(fault))

    async def timed(
        self,
        work: Callable[[], Coroutine[Any, Any, T]],
        allowed: float,
        waited: Callable[[], float],
        patience: float,
    ) -> T:
        """Do the work within `allowed` seconds, or raise OutOfTime.

        `waited` is a clock whose time does not count. If the episode is cancelled, the work has
        `patience` seconds to finish all the same.
        """
        if self.earlier.lost >= MAX_LOST:
            cause = f"{MAX_LOST} workers died or stalled during this step."
            raise Permanent(FaultKind.WORKER_LOST, cause)
        if allowed <= 0:
            raise OutOfTime
        task = asyncio.create_task(work())
        try:
            while not task.done():
                if self.seconds >= allowed:
                    raise OutOfTime
                await self._wait(task, min(_TICK, allowed - self.seconds), waited)
            if task.cancelled():
                raise Transient(FaultKind.ENVIRONMENT_ERROR, "Its own code raised CancelledError.")
            return task.result()
        except asyncio.CancelledError:
            if patience and not self.hurry:
                await asyncio.wait([task], timeout=patience)
                if task.done() and not task.cancelled() and not task.exception():
                    return task.result()
            raise
        finally:
            task.cancel()

    def report(self, fault: Fault) -> FaultReport:
        spent = isinstance(fault, Transient) and self.earlier.faults + 1 >= self.tries
        failure = Failure(
            step=self.step,
            kind=fault.kind,
            cause=shorten(printable(redact(str(fault))), 2000),
            permanent=isinstance(fault, Permanent),
            retries=self.earlier.count,
            logs=digest_of(fault.logs) if fault.logs else None,
        )
        return FaultReport(
            failure=failure,
            final=spent or isinstance(fault, Permanent | Exhausted),
            waiting=isinstance(fault, Unavailable),
            retry_after=fault.retry_after,
            sort=_sort(fault),
        )

    async def _wait(
        self, task: asyncio.Task[Any], seconds: float, waited: Callable[[], float]
    ) -> None:
        began, before = time.monotonic(), waited()
        await asyncio.wait([task], timeout=max(seconds, 0.01))
        own = time.monotonic() - began - max(waited() - before, 0)
        # A far longer gap means that the process was frozen, which is not the episode's time.
        self.seconds += min(max(own, 0), seconds + 2)


def _sort(fault: Fault) -> str:
    return f"{type(fault).__name__} {fault.kind}"
