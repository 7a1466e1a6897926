"""What each released format stored: a home, its output folders and its histories in flight."""

import json
import tarfile
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer

import perdure
from perdure.workers.episodes import WORKFLOWS
from tests.support.processes import lines

RELEASED = (1,)
FINISHED = ("mixed", "fork", "rescored", "gateway", "desktop")


@pytest.fixture(params=RELEASED)
def stored(request, alone):
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.gz")) as archive:
        archive.extractall(alone.folder, filter="data")
    return alone


def holds(now, was):
    """A later release may add to a row, and may take nothing away."""
    if isinstance(was, dict):
        return isinstance(now, dict) and all(
            key in now and holds(now[key], value) for key, value in was.items()
        )
    if isinstance(was, list):
        return isinstance(now, list) and len(now) == len(was) and all(map(holds, now, was))
    return now == was


async def test_the_journal_gives_the_rows_that_it_gave(stored):
    async with perdure.connect(home=stored.folder / ".perdure") as client:
        for name in FINISHED:
            folder = stored.folder / name
            run = await client.attach(json.loads((folder / "run.json").read_text())["run"])
            now = {outcome.episode_id: outcome.row async for outcome in run}
            was = lines(folder / "rollouts.jsonl") + lines(folder / "rollouts_failures.jsonl")
            assert was and holds(now, {row["perdure"]["episode_id"]: row for row in was})


def test_its_runs_go_on_from_where_they_were(stored, model):
    assert "6 runs" in stored.run("runs") and stored.status("desktop")["success_rate"] == 1

    stored.run("unpause", "killed")
    stored.run("run", "killed.yaml", "--model-url", model.url, "-o", "killed")
    stored.run("retry", "mixed", "--model-url", model.url)

    for name in ("killed", "mixed"):
        assert [row["reward"] for row in lines(stored.folder / name / "rollouts.jsonl")] == [1, 1]
    assert len(model.requests) == 2 * 2 + 3


async def test_its_run_in_flight_replays(stored):
    """Its episodes' workflows are replaced instead, as test_takeover.py shows."""
    histories = json.loads((stored.folder / "histories.json").read_text())
    replayer = Replayer(workflows=WORKFLOWS, data_converter=pydantic_data_converter)

    def kind(history):
        return history["events"][0]["workflowExecutionStartedEventAttributes"]["workflowType"][
            "name"
        ]

    [run] = [history for history in histories if kind(history) == "Run"]
    replayed = await replayer.replay_workflow(WorkflowHistory.from_json("stored", run))

    assert replayed.replay_failure is None and len(histories) == 3
