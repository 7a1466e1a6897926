"""`dispatch: local`."""

import json

import pytest

import perdure
from perdure.environments.counter import Counter
from tests.support.history import eventually, timeline
from tests.support.processes import lines, write_rows
from tests.support.tasks import run_command, task

LOCAL = {"environment": "counter", "dispatch": "local"}
tried = []


class Flaky(Counter):
    faults: int = 0

    def increment_counter(self, count: int):
        tried.append(self.episode_id)
        assert tried.count(self.episode_id) > self.faults
        self.count += count


async def queued(temporal, outcome):
    return [label for label, _ in await timeline(temporal, outcome.episode_id)]


async def test_only_model_calls_are_queued_and_the_other_steps_keep_their_names(client, temporal):
    outcome = await client.episode(LOCAL, task(1))

    assert outcome.reward == 1
    steps = await timeline(temporal, outcome.episode_id)
    assert [label for label, _ in steps] == [f"model · turn {n}" for n in (1, 2, 3)]
    assert all(queue.endswith("-model-default") for _, queue in steps)
    history = await temporal.get_workflow_handle(outcome.episode_id).fetch_history()
    markers = [e.marker_recorded_event_attributes.details for e in history.events]
    names = [
        json.loads(m["data"].payloads[0].data)["activity_type"] for m in markers if "data" in m
    ]
    assert " ".join(names) == "seed open_agent tool tool close_agent verify close_resources outcome"


async def test_a_local_fault_counts_as_a_try_and_the_next_is_queued(client, temporal):
    def flaky(faults):
        return LOCAL | {"environment": {"type": Flaky, "fields": {"faults": faults}}}

    mended, broken = [await client.episode(flaky(n), task(1)) for n in (2, 3)]

    assert (mended.reward, mended.row["perdure"]["retries"]) == (1, 2)
    assert (await queued(temporal, mended)).count("tool · increment_counter") == 1
    assert isinstance(broken, perdure.Failed) and broken.kind == "environment_error"
    assert [tried.count(outcome.episode_id) for outcome in (mended, broken)] == [3, 3]


async def test_a_step_that_may_take_hours_is_queued(client, temporal):
    outcome = await client.episode(LOCAL | {"limits": {"verify": "2h"}}, task(1))

    assert [label for label in await queued(temporal, outcome) if "model" not in label] == [
        "verify"
    ]


class Stuck(Counter):
    async def increment_counter(self, count: int):
        tried.append(self.episode_id)
        await eventually(lambda: False, seconds=200)


async def test_a_cancellation_reaches_a_local_step(client):
    run = await client.run(LOCAL | {"environment": {"type": Stuck}}, [task(1)])
    await eventually(lambda: f"{run.id}.0.0" in tried)
    await run.cancel()

    assert [(outcome.kind, outcome.step) async for outcome in run] == [("cancelled", "tool")]
    assert tried.count(f"{run.id}.0.0") == 1


DEADLY = """
import os, pathlib
from temporalio import activity
from perdure.environments.counter import Counter

class Deadly(Counter):
    async def seed(self, task):
        await self._die("seed")

    async def increment_counter(self, count: int):
        await self._die("tool")

    def close(self):
        pass

    async def _die(self, step):
        with open("attempts", "a") as attempts:
            print(step, "local" if activity.info().is_local else "queued", file=attempts)
        if activity.info().is_local:
            os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_a_step_that_may_have_killed_its_worker_goes_to_the_queue_where_deaths_are_counted(
    shell, model
):
    (shell.folder / "env.py").write_text(DEADLY)
    (shell.folder / "recipe.yaml").write_text("environment: env.py:Deadly\ndispatch: local")
    write_rows(shell.folder / "tasks.jsonl", [task(0)])
    for status in (-9, -9, 0):
        shell.run(*run_command(model, recipe="recipe.yaml"), status=status)

    attempts = (shell.folder / "attempts").read_text().splitlines()
    assert attempts == ["seed local", "seed queued", "tool local", "tool queued"]
    [row] = lines(shell.folder / "out/rollouts.jsonl")
    assert row["reward"] == 1
    assert "an earlier attempt at the seed" in row["perdure"]["left_open"][0]
