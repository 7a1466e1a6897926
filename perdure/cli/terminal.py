"""Printing, logging and Ctrl-C, for every command."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

from perdure.core.text import printable

T = TypeVar("T")


def say(*lines: str) -> None:
    print(printable("\n".join(lines)), flush=True)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return (
        f"{hours}h{minutes:02}m"
        if hours
        else f"{minutes}m{seconds:02}s"
        if minutes
        else f"{seconds}s"
    )


class _Stderr(logging.Handler):
    """A handler that looks up sys.stderr each time, because the progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def start_logging(verbose: bool) -> None:
    handler = _Stderr()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("perdure").setLevel(logging.INFO if verbose else logging.WARNING)
    # The SDK warns of things that it then retries, such as a task cut short by a frozen process.
    logging.getLogger("temporalio").setLevel(logging.ERROR)


def run_until_signal(work: Coroutine[Any, Any, T]) -> T | None:
    """Run the work. Ctrl-C or SIGTERM cancels it and gives None, and a second exits at once."""

    async def main() -> T | None:
        task = asyncio.create_task(work)

        def stop() -> None:
            if task.cancelling():
                os._exit(1)
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    # A step makes thousands of short-lived objects, and by default every 700 start a collection.
    gc.freeze()
    gc.set_threshold(20_000)
    # asyncio.run would wait for every task, even a step that user code keeps alive.
    return uvloop.new_event_loop().run_until_complete(main())
