"""Threads for users' methods. A hang blocks neither other calls nor the end of the process.

The standard library's pool has a fixed size, and is waited for at exit.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue

_jobs = SimpleQueue[Callable[[], None]]()
_idle = threading.Semaphore(0)


def start(job: Callable[[], None]) -> None:
    """Run the job, which must not raise, in an idle daemon thread or else a new one."""
    if not _idle.acquire(blocking=False):
        threading.Thread(target=_serve, daemon=True).start()
    _jobs.put(job)


def _serve() -> None:
    while True:
        _jobs.get()()
        _idle.release()
