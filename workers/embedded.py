"""A home's own Temporal server: file-backed, on loopback, shared by whoever uses that home."""

import asyncio
import fcntl
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from perdure.core import keys
from perdure.core.errors import BadInput, PerdureError
from perdure.core.files import replacing
from perdure.core.home import keep_private, make_home
from perdure.core.log import log
from perdure.workers.programs import find_program

HOST = "127.0.0.1"
_START_SECONDS = 60
_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 4)
"""Given every core, the server spends a fifth of all the CPU on competing with the workers."""
_SETTINGS = {
    # By default the server reports its version and its set-up to Temporal's makers.
    "frontend.enableServerVersionCheck": False,
    # By default each hand-off between steps waits 50 ms for the next poll.
    "history.transferProcessorMaxPollRPS": 1000,
    "system.enableActivityEagerExecution": True,
    "matching.enableFairness": True,
    # A dispatcher keeps a long poll open for each episode in flight.
    "frontend.namespaceCount": 200_000,
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
}
_PRAGMAS = {
    "journal_mode": "WAL",
    "synchronous": "NORMAL",
    "temp_store": "MEMORY",
    "cache_size": -16_000,
    "wal_autocheckpoint": 4000,
}


class Ports(NamedTuple):
    grpc: int
    ui: int

    @property
    def address(self) -> str:
        return f"{HOST}:{self.grpc}"

    @property
    def ui_url(self) -> str:
        return f"http://{HOST}:{self.ui}"


class Embedded:
    """Three locks: users share one, the live server holds one, and one guards starting it."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "temporal"

    def running(self) -> Ports | None:
        with suppress(FileNotFoundError), (self._folder / "server.lock").open() as lock:
            if not _try_lock(lock, fcntl.LOCK_SH):
                return self._saved_ports()
        return None

    @asynccontextmanager
    async def use(self, wanted: Ports | None = None) -> AsyncIterator[Ports]:
        """Start or join the server, and restart it whenever it dies. `wanted` is a preference."""
        try:
            make_home(self._folder.parent)
            with suppress(FileExistsError):
                self._folder.mkdir()
                keep_private(self._folder)
            users = (self._folder / "users.lock").open("a")
        except OSError as error:
            raise BadInput(f"PERDURE_HOME cannot be written: {error}. Choose another.") from None
        try:
            await _lock(users, fcntl.LOCK_SH)
            ports = await self._ensure(wanted)
            watching = asyncio.create_task(self._watch(ports))
            try:
                yield ports
            finally:
                watching.cancel()
        finally:
            last = _try_lock(users, fcntl.LOCK_EX)
            users.close()
            for _ in range(200 if last else 0):
                if not self.running():
                    break
                await asyncio.sleep(0.01)

    async def _watch(self, ports: Ports) -> None:
        while True:
            await asyncio.sleep(0.25)
            if not self.running():
                log.warning("Temporal has stopped; starting it again")
                try:
                    await self._ensure(ports, insist=True)
                except (PerdureError, OSError) as error:
                    log.error("Temporal did not start", cause=error)
                    await asyncio.sleep(2)

    async def _ensure(self, wanted: Ports | None, *, insist: bool = False) -> Ports:
        with (self._folder / "start.lock").open("a") as starting:
            await _lock(starting, fcntl.LOCK_EX)
            if not (ports := self.running()):
                ports = wanted if wanted and insist else _free(wanted or self._saved_ports())
                await self._spawn(ports)
            deadline = time.monotonic() + _START_SECONDS
            while not _listening(ports.grpc):
                if not self.running() or time.monotonic() > deadline:
                    said = (self._folder / "server.log").read_text(errors="replace")[-600:]
                    raise PerdureError(f"Temporal did not start in {self._folder}: {said.strip()}")
                await asyncio.sleep(0.02)
            return ports

    async def _spawn(self, ports: Ports) -> None:
        command = [
            *(await find_program("temporal", "temporalio-cli"), "server", "start-dev"),
            *("--ip", HOST, "--port", ports.grpc, "--ui-port", ports.ui, "--log-level", "error"),
            *("--db-filename", self._folder / "state.db"),
            *(f"--sqlite-pragma={key}={value}" for key, value in _PRAGMAS.items()),
            *(f"--dynamic-config-value={key}={json.dumps(v)}" for key, v in _SETTINGS.items()),
        ]
        guard = [sys.executable, "-IS", Path(__file__).with_name("server_guard.py")]
        with replacing(self._folder / "ports.json") as file:
            file.write(json.dumps(ports._asdict() | {"inode": self._inode()}).encode())
        with (
            (self._folder / "server.lock").open("a") as lock,
            (self._folder / "server.log").open("w") as output,
        ):
            await _lock(lock, fcntl.LOCK_EX)
            process = subprocess.Popen(  # noqa: ASYNC220 (it has to outlive this event loop)
                list(map(str, [*guard, self._folder / "users.lock", lock.fileno(), *command])),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock.fileno()],
                start_new_session=True,
                env={"GOMAXPROCS": str(_THREADS)}
                | {
                    k: v
                    for k, v in os.environ.items()
                    if not (k.startswith(("TEMPORAL_", "OPENAI_", "AWS_")) or keys.found_in(v))
                },
            )
        threading.Thread(target=process.wait, daemon=True).start()

    def _saved_ports(self) -> Ports | None:
        with suppress(OSError, ValueError, TypeError, AttributeError):
            saved = json.loads((self._folder / "ports.json").read_text())
            # A copy of a home that took the original's ports could reach the original's server.
            if saved.pop("inode", None) in (None, self._inode()):
                return Ports(**saved)
        return None

    def _inode(self) -> int:
        return self._folder.stat().st_ino


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def _lock(file: IO[str], kind: int) -> None:
    while not _try_lock(file, kind):  # noqa: ASYNC110 (another process holds it)
        await asyncio.sleep(0.02)


def _free(wanted: Ports | None) -> Ports:
    """Spares come from below the range of outgoing connections, which could take one meanwhile."""
    spares = (port for port in random.sample(range(20000, 32000), 200) if _is_free(port))
    return Ports(*(port if port and _is_free(port) else next(spares) for port in wanted or (0, 0)))


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.create_server((HOST, port)):
        return True
    return False


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
