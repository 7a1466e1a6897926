"""Waiting out the outage of something that the work cannot do without."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tenacity import AsyncRetrying, retry_if_exception, wait_fixed

T = TypeVar("T")


async def outwait(work: Callable[[], Awaitable[T]], passing: Callable[[Any], bool]) -> T:
    """Retry `work` each second, for as long as `passing` says that its error is temporary."""

    async def once() -> T:
        return await work()

    return await AsyncRetrying(retry=retry_if_exception(passing), wait=wait_fixed(1))(once)
