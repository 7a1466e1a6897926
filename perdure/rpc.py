"""What an error from Temporal means."""

from collections.abc import Iterator
from contextlib import contextmanager

from temporalio.service import RPCError, RPCStatusCode

_PASSING = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
)


def will_pass(error: RPCError) -> bool:
    return error.status in _PASSING


@contextmanager
def unless_gone() -> Iterator[None]:
    """Skip the rest of the block if the workflow has yet to start, or has been forgotten."""
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
