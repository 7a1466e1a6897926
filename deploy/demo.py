"""Runs the demo recipe against MODEL_URL if that is set, else against a small local model."""

import os
import signal
import subprocess
import sys
import time

from perdure.errors import PerdureError


def main() -> int:
    if url := os.environ.get("MODEL_URL"):
        return run_recipe(url, os.environ.get("MODEL"))
    # Imported late: with MODEL_URL, the packages that it needs are not installed.
    from deploy.local_model.server import serve

    with serve() as url:
        return run_recipe(url)


def run_recipe(url: str, model: str | None = None) -> int:
    command = [sys.executable, "-m", "perdure", "run", "demo", "--model-url", url]
    command += ["--output", time.strftime("out/demo-%Y%m%d-%H%M%S")]
    if model:
        command += ["--model", model]
    with subprocess.Popen(command) as run:
        # The terminal sends Ctrl-C to the run too, and the run needs its model until it has ended.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: run.terminate())
        try:
            status = run.wait()
        except PerdureError:  # the local model died, and the run would wait for it to come back
            run.terminate()
            raise
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except PerdureError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
