"""From the command to its first row, each time in a new home, and the time of --help."""

import statistics
import tempfile
import time

from tests.support.model import ScriptedModel
from tests.support.processes import Shell, lines, until

RUNS = 7


def first_row(model: ScriptedModel) -> float:
    with tempfile.TemporaryDirectory() as folder, Shell(folder) as shell:
        began = time.monotonic()
        run = shell.start("run", "counter", "--model-url", model.url, "--output", "out")
        until(lambda: lines(shell.folder / "out/rollouts.jsonl"))
        seconds = time.monotonic() - began
        run.wait(0)
        return seconds


def help_text() -> float:
    with Shell(".") as shell:
        began = time.monotonic()
        shell.start("--help").popen.wait()
        return time.monotonic() - began


def main() -> None:
    with ScriptedModel() as model:
        first_row(model)  # Fetches Temporal and compiles the source, as an install would have.
        for name, measure in (("first row", lambda: first_row(model)), ("--help", help_text)):
            times = [measure() for _ in range(RUNS)]
            print(f"{name}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")


if __name__ == "__main__":
    main()
