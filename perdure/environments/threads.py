"""Daemon threads for users' methods, so that a hang blocks neither a pool nor the process's exit.

A thread costs more to start than most tools do to run, so one waits for its episode's next call. No
other episode gets it, since it may hold thread-local state.
"""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from perdure.core.types import EpisodeId

_LINGER = 0.5
_idle: dict[EpisodeId, SimpleQueue[Callable[[], None]]] = {}
_lock = threading.Lock()


def start(episode: EpisodeId, job: Callable[[], None]) -> None:
    """Run the job, which must not raise."""
    with _lock:
        jobs = _idle.pop(episode, None)
    if jobs is None:
        jobs = SimpleQueue()
        threading.Thread(target=_serve, args=(episode, jobs), daemon=True).start()
    jobs.put(job)


def _serve(episode: EpisodeId, jobs: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            jobs.get(timeout=_LINGER)()
        except Empty:
            with _lock:
                # Otherwise this thread has just been given a job.
                if _idle.get(episode) is jobs:
                    del _idle[episode]
                    return
        else:
            if _idle.setdefault(episode, jobs) is not jobs:
                return
