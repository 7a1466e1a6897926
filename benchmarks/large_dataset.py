"""The first row and peak memory of a large run, at concurrency 64, cancelled after 2,000 rows.

Temporal is killed once on the way.
"""

import re
import tempfile
import time
from pathlib import Path

from tests.support.model import ScriptedModel, says
from tests.support.processes import Shell, until, write_rows
from tests.support.tasks import run_command, tasks


def measure(size: int) -> str:
    with (
        tempfile.TemporaryDirectory() as folder,
        Shell(folder) as shell,
        ScriptedModel(lambda _: says("no")) as model,
    ):
        write_rows(shell.folder / "tasks.jsonl", tasks(size))
        rollouts, began = shell.folder / "out/rollouts.jsonl", time.monotonic()
        run = shell.start(*run_command(model, "--concurrency", 64))
        until(lambda: rollouts.exists() and rollouts.stat().st_size)
        first_row = time.monotonic() - began
        until(lambda: len(model.requests) >= 1000, 600)
        next(process for process in run.family() if process.name() == "temporal").kill()
        until(
            lambda: len(model.requests) >= 2000 and rollouts.read_bytes().count(b"\n") >= 2000, 600
        )
        status = Path(f"/proc/{run.popen.pid}/status").read_text()
        peak = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
        shell.run("cancel", "out")
        run.wait(1)
        counts = {k: v for k, v in shell.status().items() if k in ("scored", "failures", "pending")}
        return f"{size:,} tasks: first row at {first_row:.1f} s, peak {peak:.0f} MiB; {counts}"


if __name__ == "__main__":
    for size in (20_000, 200_000):
        print(measure(size))
