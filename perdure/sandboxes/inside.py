"""A socket that belongs to a container's network, so that we can listen on its own loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from perdure.core.errors import FaultKind, Permanent
from perdure.core.text import ending_of

_SEND = (
    "import socket as s; new = s.socket(); s.send_fds(s.socket(fileno=0), [b'.'], [new.fileno()])"
)


def socket_in(container: str, pid: int) -> socket.socket:
    """Make a socket in the container's network, through a helper process. This blocks."""
    as_its_owner = ["--user", "--preserve-credentials"] if os.geteuid() else []
    helper = ["nsenter", f"--target={pid}", "--net", *as_its_owner, sys.executable, "-ISc", _SEND]
    ours, theirs = socket.socketpair()
    try:
        # A remote engine's process ids mean something else here.
        if container not in Path(f"/proc/{pid}/mountinfo").read_text():
            raise OSError("its engine runs on another machine")
        done = subprocess.run(helper, stdin=theirs.fileno(), capture_output=True, text=True)
        if done.returncode:
            raise OSError(done.stderr)
        inside = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
        inside.set_inheritable(False)
        return inside
    except OSError as error:
        raise Permanent(
            FaultKind.GATEWAY_UNREACHABLE,
            f"The gateway cannot listen inside the sandbox: {ending_of(str(error), 300)}. "
            "Set agent.gateway to an address of this machine that the sandbox can reach.",
        ) from None
    finally:
        ours.close()
        theirs.close()
