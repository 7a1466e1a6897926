"""An upgrade must not strand an episode in flight."""

import gzip
import json

import pytest
from temporalio.client import WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner
from temporalio.workflow import NondeterminismError

from perdure.core.errors import BadInput
from perdure.workers import episodes
from perdure.workflows.episode import EpisodeWorkflow
from perdure.workflows.messages import Job
from tests.workflows.endings import ENDINGS, HISTORIES, LONG, PLAIN, facts


async def replay(name, **options):
    replayer = Replayer(
        workflows=episodes.WORKFLOWS, data_converter=pydantic_data_converter, **options
    )
    histories = json.loads(gzip.decompress((HISTORIES / f"{name}.json.gz").read_bytes()))
    for history in histories:
        await replayer.replay_workflow(WorkflowHistory.from_json(name, history))
    return [
        history["events"][0]["workflowExecutionStartedEventAttributes"] for history in histories
    ]


@pytest.mark.parametrize("name", ENDINGS | LONG)
async def test_a_recorded_history_replays_in_the_sandbox(name):
    starts = await replay(name)

    kinds = {start["workflowType"]["name"] for start in starts}
    assert kinds == {"Episode", "Run", *["Call"] * (name == "command")}
    assert any("continuedExecutionRunId" in start for start in starts) == (name in LONG)


async def test_replay_notices_a_changed_workflow(monkeypatch):
    async def in_another_order(self):
        await self.steps.close("outcome")

    monkeypatch.setattr(EpisodeWorkflow, "close", in_another_order)
    with pytest.raises(NondeterminismError):
        await replay("scored", workflow_runner=UnsandboxedWorkflowRunner())


@pytest.mark.parametrize("name", ENDINGS)
@pytest.mark.slow
async def test_each_ending_with_the_workflow_cache_off(client, model, monkeypatch, name):
    monkeypatch.setattr(episodes, "CACHED_WORKFLOWS", 0)
    ending = ENDINGS[name]
    _, outcome = await ending.play(client, model)

    assert facts(outcome) == PLAIN | {"termination": ending.termination} | ending.shows


def test_a_task_in_a_newer_format_is_refused():
    with pytest.raises(BadInput, match="is in format 99, and this Perdure reads up to 2"):
        Job.model_validate_json('{"format": 99}')
