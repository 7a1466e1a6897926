"""A journal that somebody or something has damaged."""

import pytest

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
    assert "mean reward  1.000 (std 0.000) over 2" in alone.run("retry", "out")
    assert sum(request.answered for request in model.requests) == 8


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
