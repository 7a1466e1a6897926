"""A journal that somebody or something has damaged."""

import pytest
from temporalio.client import WorkflowExecutionStatus

from perdure.activities.follow import Follower
from perdure.journal.journal import Journal
from perdure.types import EpisodeId
from tests.support.history import eventually
from tests.support.model import follows_the_prompt, stall_after
from tests.support.processes import lines, until, write_rows
from tests.support.tasks import run_command, tasks


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("")])
def test_a_damaged_episode_fails_by_name_and_goes_on_once_it_is_restored(alone, model, damage):
    write_rows(alone.folder / "tasks.jsonl", tasks(2))
    model.script = stall_after(2)
    running = alone.start(*run_command(model))
    until(lambda: len(model.requests) == 6)
    running.kill(family=True)
    [record] = alone.folder.glob(".perdure/journal/*/episodes/0.0/000004")
    backup, model.script = record.read_bytes(), follows_the_prompt
    damage(record)

    assert "1 scored, 1 failed" in alone.run(*run_command(model), status=1)
    [about] = [row["perdure"] for row in lines(alone.folder / "out/rollouts_failures.jsonl")]
    assert about["termination"] == "journal_damaged" and about["left_open"]
    assert str(record) in about["failure"]["cause"]

    record.write_bytes(backup)
    assert (
        "mean reward  1.000 (95% interval 0.342 to 1.000, standard error 0.000) over 2"
        in alone.run("retry", "out")
    )
    assert sum(request.answered for request in model.requests) == 8


async def test_an_episode_reported_as_damaged_has_no_workflow_left_to_race_its_retry(
    client, temporal, home, model
):
    model.script = stall_after(1)
    run = await client.run("counter", tasks(1))
    await eventually(lambda: len(model.requests) == 2)
    (home / f"journal/{run.id}/episodes/0.0/000002").write_text("")
    # As after a resume: this dispatcher has read nothing yet, and no step has seen the damage.
    journal, id = Journal(client._backend.journal.store), EpisodeId.parse(f"{run.id}.0.0")
    first = (await temporal.get_workflow_handle(str(id)).describe()).run_id

    result = await Follower(temporal, journal, await journal.plan(run.id, 0), id, 0).result()

    assert result.termination == "journal_damaged"
    described = await temporal.get_workflow_handle(str(id), run_id=first).describe()
    assert described.status == WorkflowExecutionStatus.TERMINATED


def test_one_damaged_record_costs_one_row_and_a_damaged_page_is_named(alone, model):
    write_rows(alone.folder / "tasks.jsonl", tasks(3))
    alone.run(*run_command(model))
    (alone.folder / "out/rollouts.jsonl").unlink()
    next(alone.folder.glob(".perdure/journal/*/episodes/1.0/000002")).write_text("")

    assert "1 row could not be written" in alone.run(*run_command(model), status=1)
    assert len(lines(alone.folder / "out/rollouts.jsonl")) == 2

    [page] = alone.folder.glob(".perdure/journal/*/tasks/*")
    page.write_text("")
    assert str(page) in alone.run(*run_command(model, "--repeats", 2), status=1)
