"""Running a program on this machine, and reading no more of its output than is wanted."""

import asyncio
import os
import signal
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from perdure.sandboxes.sandbox import MIB, ScriptResult

_KEPT_ERRORS = 64 * 1024


async def run_program(
    *words: str,
    stdin: bytes,
    limit: int,
    merged: bool = False,
    env: Mapping[str, str] | None = None,
) -> ScriptResult:
    """Run a program. With `merged`, give the end of both its streams together as `errors`."""
    # In a session of its own, so that Ctrl-C at the terminal does not reach it.
    process = await asyncio.create_subprocess_exec(
        *words,
        env=env,
        # podman leaves a file named oom where it was started, if a container runs out of memory.
        cwd=tempfile.gettempdir(),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT if merged else asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        _, output, errors = await asyncio.gather(
            _feed(process, stdin),
            _head(None if merged else process.stdout, limit, process),
            _tail(process.stdout if merged else process.stderr, limit if merged else None),
        )
        status = await process.wait()
        return ScriptResult(0 if len(output) == limit else status, output, errors)
    finally:
        _kill(process)


async def _feed(process: asyncio.subprocess.Process, data: bytes) -> None:
    assert process.stdin
    # uvloop raises RuntimeError for a pipe whose reader has already left.
    with suppress(OSError, RuntimeError):
        process.stdin.write(data)
        await process.stdin.drain()
    process.stdin.close()


async def _head(
    stream: asyncio.StreamReader | None, limit: int, process: asyncio.subprocess.Process
) -> bytes:
    data = bytearray()
    while stream and (chunk := await stream.read(MIB)):
        data += chunk[: limit - len(data)]
        if len(data) == limit:
            _kill(process)
    return bytes(data)


async def _tail(stream: asyncio.StreamReader | None, limit: int | None) -> str:
    data = bytearray()
    while stream and (chunk := await stream.read(MIB)):
        data += chunk
        del data[: -(limit or _KEPT_ERRORS)]
    return data.decode(errors="replace")


def _kill(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
