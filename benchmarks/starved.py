"""Whether a call is paid for twice when eight busy loops compete with Perdure for the CPU."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.compare.stub import Stub
from benchmarks.compare.work import Work
from tests.support.processes import Shell, lines

LOOPS = 8
WORK = Work(episodes=128, calls=10, delay=3, in_flight=None)


def measure(*, shared: bool) -> str:
    with (
        tempfile.TemporaryDirectory() as at,
        Shell(at) as shell,
        Stub(WORK.calls, WORK.delay) as model,
    ):
        WORK.write(shell.folder / "tasks.jsonl")
        flags: tuple[str, ...] = ("--model-url", model.url)
        if shared:
            shell.env |= shell.up()[1]
            shell.start("worker", "episodes").says("Serving")
            shell.start("worker", "model", *flags).says("Serving")
            flags = ()
        with busy_loops():
            began = time.monotonic()
            turns = f"agent.max_turns={WORK.calls + 1}"
            run = shell.start(
                "run", "counter", "--dataset", "tasks.jsonl", "-o", "out", "--set", turns, *flags
            )
            run.wait(0, seconds=3600)
        right = sum(row["reward"] == 1 for row in lines(shell.folder / "out/rollouts.jsonl"))
        ledger = model.ledger()
    return (
        f"{right} of {WORK.episodes} right in {time.monotonic() - began:.0f} s. "
        f"Of {len(ledger.calls):,} calls, {ledger.paid_again} were paid for again, "
        f"and {ledger.cut_off} were cut off."
    )


@contextmanager
def busy_loops() -> Iterator[None]:
    # In sessions of their own, as Linux may otherwise give all the loops one share between them.
    command = [
        sys.executable,
        "-c",
        f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))",
    ]
    loops = [subprocess.Popen(command, start_new_session=True) for _ in range(LOOPS)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


if __name__ == "__main__":
    print("one command:", measure(shared=False), flush=True)
    print("shared workers:", measure(shared=True))
