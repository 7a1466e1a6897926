import asyncio
import json
import tarfile
from pathlib import Path

from temporalio.client import Client, WorkflowExecutionStatus

from tests.support.processes import lines


async def test_an_older_formats_workflows_are_ended_and_their_episodes_go_on(alone, model):
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        archive.extractall(alone.folder, filter="data")
    run = json.loads((alone.folder / "killed/run.json").read_text())["run"]
    temporal = await Client.connect(alone.up()[1]["TEMPORAL_ADDRESS"])
    # No worker will ever run these, as none could run code that has since been deleted.
    old = [
        await temporal.start_workflow("Episode", id=f"{run}.{task}.0", task_queue="older")
        for task in (0, 1)
    ]

    await asyncio.to_thread(alone.run, "unpause", "killed")
    await asyncio.to_thread(
        alone.run, "run", "killed.yaml", "--model-url", model.url, "-o", "killed"
    )

    for handle in old:
        about = await temporal.get_workflow_handle(
            handle.id, run_id=handle.result_run_id
        ).describe()
        assert about.status == WorkflowExecutionStatus.TERMINATED
    assert [row["reward"] for row in lines(alone.folder / "killed/rollouts.jsonl")] == [1, 1]
    assert len(model.requests) == 2 * 2
