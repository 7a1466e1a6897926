import asyncio

import pytest

from tests.support.model import stall_after
from tests.support.processes import lines, until
from tests.support.tasks import task


@pytest.mark.slow
def test_only_a_run_that_is_known_to_be_over_is_deleted(alone, model):
    journal, model.script = alone.folder / ".perdure/journal", stall_after(0)
    run = alone.start("run", "counter", "--model-url", model.url, "-o", "out")
    id = run.says(r"Run (\w+):")[1]
    until(lambda: model.requests)
    run.kill()
    (journal / "weights").mkdir()
    (journal / "weights/model.bin").write_text("precious")

    assert "weights" not in alone.run("runs") and "has no run" in alone.run(
        "delete", "weights", status=2
    )
    assert "is not over" in alone.run("delete", id, status=2)
    (plan := journal / id / "plans/000000").write_text(
        plan.read_text().replace('"format": 2', '"format": 99')
    )
    assert "Upgrade Perdure" in alone.run("delete", id, status=2) and plan.exists()


async def test_a_run_from_python_gets_a_folder_by_attach(client, shell):
    await client.episode("counter", task(1), id="from-python")

    await asyncio.to_thread(shell.run, "attach", "from-python", "-o", "out")

    assert lines(shell.folder / "out/rollouts.jsonl")[0]["reward"] == 1
    assert "is a file" in shell.run(
        "export", "out", "--format", "atif", "-o", "out/run.json/x", status=2
    )
