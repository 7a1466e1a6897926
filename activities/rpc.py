"""What an error from Temporal means."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from temporalio.service import RPCError, RPCStatusCode

from perdure.core.log import log, said_lately
from perdure.core.retrying import outwait

T = TypeVar("T")
_PASSING = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
)


def will_pass(error: RPCError) -> bool:
    return error.status in _PASSING


def report_wait(error: RPCError | OSError, *, embedded: bool = False) -> None:
    """Say what is about to be tried again. The embedded server reports its own outages."""
    if not isinstance(error, RPCError):
        trouble = "waiting for the journal"
    elif not will_pass(error):
        trouble = f"waiting, as Temporal refuses a request with {error.status.name}"
    elif embedded:
        return
    else:
        trouble = "waiting for Temporal"
    if not said_lately(trouble):
        log.warning(trouble, cause=error)


async def retry_rpc(
    work: Callable[[], Awaitable[T]], *, refusals: bool = False, embedded: bool = False
) -> T:
    """Wait out an outage of Temporal. With `refusals`, also the journal's, and any refusal."""

    def passing(error: BaseException) -> bool:
        if not isinstance(error, RPCError | OSError):
            return False
        if again := refusals or (isinstance(error, RPCError) and will_pass(error)):
            report_wait(error, embedded=embedded)
        return again

    return await outwait(work, passing)


@contextmanager
def unless_gone() -> Iterator[None]:
    """Skip the rest of the block if the workflow has yet to start, or has been forgotten."""
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
