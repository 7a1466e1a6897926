"""Runs the embedded Temporal server until its last user has gone, however that user ended.

    python server_guard.py USERS_LOCK_PATH SERVER_LOCK_FD COMMAND...

A script that imports nothing of Perdure, so that it starts at once and stays small.
"""

import ctypes
import fcntl
import os
import signal
import subprocess
import sys
import threading

_PR_SET_PDEATHSIG = 1


def _die_with_guard() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main(users_lock: str, server_lock: str, *command: str) -> None:
    server = subprocess.Popen(command, pass_fds=[int(server_lock)], preexec_fn=_die_with_guard)
    os.close(int(server_lock))

    def stop_when_unused() -> None:
        # Each user holds this lock shared. Keeping it makes newcomers wait for a fresh server.
        fcntl.flock(os.open(users_lock, os.O_RDONLY), fcntl.LOCK_EX)
        # The server must survive SIGKILL anyway, and a graceful stop takes seconds.
        server.kill()

    threading.Thread(target=stop_when_unused, daemon=True).start()
    server.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
