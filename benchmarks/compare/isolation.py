"""Runs the comparison where nothing but loopback can be reached.

Ray, which NeMo Gym can start, queries cloud metadata addresses unless the home folder holds
ray_bootstrap_config.yaml. The file prevents that, and the namespace makes sure.
"""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil

_OUTER = "COMPARE_OUTER_NETWORK"
_RAY_FILE = "ray_bootstrap_config.yaml"
_RAY_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_DROPPED = ("PERDURE_", "TEMPORAL_", "OPENAI_", "NEMO_GYM_", "INSPECT_", "RAY_", "XDG_", "PYTHON")
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def entered() -> bool:
    return os.environ.get(_OUTER, _network()) != _network()


def rerun() -> int:
    """Run this command again in a new network namespace and home, and return its status."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        sys.exit(f"Nothing was run: `{' '.join(unshare)}` cannot make a network namespace here.")
    with tempfile.TemporaryDirectory(prefix="compare-home-") as home:
        Path(home, _RAY_FILE).write_text("{}\n")
        # Temporal and the peers are in the real home's cache.
        Path(home, ".cache").mkdir()
        Path(home, ".cache/perdure").symlink_to(platformdirs.user_cache_path("perdure"))
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_DROPPED) and not name.lower().endswith("_proxy")
        }
        env |= {"HOME": home, _OUTER: _network(), **_RAY_SETTINGS}
        inner = subprocess.Popen([*unshare, sys.executable, *sys.orig_argv[1:]], env=env)
        signal.signal(signal.SIGTERM, lambda *_: inner.terminate())
        while inner.returncode is None:
            with suppress(KeyboardInterrupt):  # It gets Ctrl-C too, and has processes to end.
                inner.wait()
        return inner.returncode


def raise_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def require() -> None:
    up = [name for name, interface in psutil.net_if_stats().items() if "up" in interface.flags]
    if not (entered() and up == ["lo"] and (Path.home() / _RAY_FILE).exists()):
        sys.exit("A peer runs only in the private namespace that its benchmark makes.")


def _network() -> str:
    return str(Path("/proc/self/ns/net").readlink())
