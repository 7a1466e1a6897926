"""Runs llama-server on loopback for the length of a `with` block."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import platformdirs

from deploy.local_model.weights import find_weights
from perdure.core.errors import BadInput, PerdureError
from perdure.workers.programs import find_program

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST = "127.0.0.1"
CONTEXT_TOKENS = 4096
REPLY_TOKENS = 128
START_SECONDS = 120
STOP_SECONDS = 5


@contextmanager
def serve(model: str = DEFAULT, port: int | None = None) -> Iterator[str]:
    """Serve `model` and yield its base URL. Use it from the main thread, as it handles signals.

    If the server dies, `PerdureError` is raised inside the block.
    """
    with _on_signal(signal.SIGTERM, lambda: sys.exit(128 + signal.SIGTERM)):
        program = asyncio.run(find_program("llama-server", "llama.cpp * cpu*"))
        weights = find_weights(model)
        port = _free_port(port or 0)
        log = platformdirs.user_log_path("perdure", ensure_exists=True) / f"llama-server-{port}.log"
        command = [str(program), *_options(weights, model.rpartition("/")[2], port)]
        with _running(command, log):
            _wait_until_ready(port, log)
            yield f"http://{HOST}:{port}/v1"


def _options(weights: Path, alias: str, port: int) -> list[str]:
    # llama.cpp's threads wait for each other, so one that shares a core with Temporal slows all.
    threads = max(1, min(4, (os.cpu_count() or 1) - 1))
    values = {
        "--model": weights,
        "--alias": alias,
        "--host": HOST,
        "--port": port,
        "--threads": threads,
        # Requests queue. On a CPU, reusing one cached prompt prefix saves more than batching does.
        "--parallel": 1,
        "--ctx-size": CONTEXT_TOKENS,
        "--n-predict": REPLY_TOKENS,
        # conda-forge builds for any x86 CPU, so it has no fast way to read 16-bit floats.
        "--cache-type-k": "f32",
        "--cache-type-v": "f32",
        "--flash-attn": "off",
        "--cache-ram": 512,  # MiB of idle prompts, where the default would keep 8 GiB
        "--chat-template-file": Path(__file__).with_name("chat_template.jinja"),
    }
    return ["--jinja", *(str(word) for option in values.items() for word in option)]


def _free_port(wanted: int) -> int:
    # A chosen port is tried too: whatever holds it could pass our health check.
    try:
        with socket.create_server((HOST, wanted)) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise BadInput(f"Cannot listen on port {wanted}, so choose another: {error}") from error


@contextmanager
def _running(command: list[str], log: Path) -> Iterator[None]:
    def check_alive() -> None:
        if (status := server.poll()) is not None:
            raise PerdureError(f"llama-server stopped with status {status}. See {log}")

    server = _start(command, log)
    try:
        with _on_signal(signal.SIGCHLD, check_alive):
            check_alive()
            yield
    finally:
        try:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(STOP_SECONDS)
        finally:
            server.kill()
            server.wait()


def _start(command: list[str], log: Path) -> subprocess.Popen[bytes]:
    # The server inherits this mask. Ctrl-C reaches the whole process group, and the model has to
    # outlast clients that are finishing their requests.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        with log.open("wb") as file:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    except OSError as error:
        raise BadInput(f"Could not start llama-server: {error}") from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _wait_until_ready(port: int, log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"http://{HOST}:{port}/health", trust_env=False).is_success:
                return
        time.sleep(0.1)
    raise PerdureError(f"llama-server was not ready after {START_SECONDS} s. See {log}")


@contextmanager
def _on_signal(number: signal.Signals, action: Callable[[], None]) -> Iterator[None]:
    previous = signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(number, previous)
