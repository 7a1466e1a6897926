"""Grading 1,000 recorded episodes of four turns again, with the model's server stopped."""

import tempfile
import time

from tests.support.model import ScriptedModel
from tests.support.processes import Shell, lines, write_rows
from tests.support.tasks import run_command, tasks

with tempfile.TemporaryDirectory() as folder, Shell(folder) as shell:
    write_rows(shell.folder / "tasks.jsonl", tasks(1000))
    with ScriptedModel() as model:
        shell.start(*run_command(model)).wait(0, seconds=1800)
    began = time.monotonic()
    shell.start("rescore", "out", "-o", "again").wait(0, 1800)
    rewards = [row["reward"] for row in lines(shell.folder / "again/rollouts.jsonl")]
    print(f"{time.monotonic() - began:.0f} s, {rewards.count(1)} rewards of 1")
