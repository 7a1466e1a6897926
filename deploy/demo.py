"""Runs a demo against MODEL_URL if that is set, else against a small local model."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deploy import podman
from perdure.core.errors import PerdureError
from perdure.sandboxes.engine import installed

_TASKS = Path(__file__).parents[1] / "examples/terminal"


def tools() -> int:
    with _model() as flags:
        return _run("demo", "demo", *flags)


def terminal() -> int:
    with _engine():
        print("The oracle runs each task's own solution.", flush=True)
        if status := _run("oracle", "harbor", f"--dataset={_TASKS}", "--agent=oracle"):
            return status
        with _model() as flags:
            print("\nNow a model tries, as mini-swe.", flush=True)
            if not os.environ.get("MODEL_URL"):
                print("This one is too small to solve a task. Give MODEL_URL for one that can.")
                flags += ["--task=greeting", "--max-output-tokens=100", "--set=agent.max_turns=4"]
            return _run("terminal", "harbor", f"--dataset={_TASKS}", *flags)


@contextmanager
def _model() -> Iterator[list[str]]:
    """The flags that lead to it."""
    if url := os.environ.get("MODEL_URL"):
        name = os.environ.get("MODEL")
        yield [f"--model-url={url}", *([f"--model={name}"] if name else [])]
        return
    # Imported late: with MODEL_URL, the packages that it needs are not installed.
    from deploy.local_model.server import serve

    with serve() as url:
        yield [f"--model-url={url}"]


@contextmanager
def _engine() -> Iterator[None]:
    """A container engine that has the examples' base image."""
    if podman.can_install():
        with podman.Podman(offline=True) as ours:
            os.environ.update(ours.settings)
            yield
    elif engine := installed():
        podman.run(engine, "pull", "python:3.11-slim")
        podman.run(engine, "tag", "python:3.11-slim", podman.BASE)
        yield
    else:
        raise PerdureError("This demo needs containers. Install podman or Docker.")


def _run(name: str, *arguments: str) -> int:
    command = [sys.executable, "-m", "perdure", "run", *arguments]
    command += ["--output", time.strftime(f"out/{name}-%Y%m%d-%H%M%S")]
    with subprocess.Popen(command) as run:
        # The terminal sends Ctrl-C to the run too, and the run needs its model until it has ended.
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        on_terminate = signal.signal(signal.SIGTERM, lambda *_: run.terminate())
        try:
            status = run.wait()
        except PerdureError:  # the local model died, and the run would wait for it to come back
            run.terminate()
            raise
        finally:
            signal.signal(signal.SIGINT, on_interrupt)
            signal.signal(signal.SIGTERM, on_terminate)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    try:
        sys.exit(terminal() if sys.argv[1:] == ["terminal"] else tools())
    except PerdureError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
