"""Which changes to a dataset `rescore` accepts."""

import random
import shutil

import pytest

import perdure
from perdure.client.branching.same_tasks import check_same_tasks
from perdure.client.revisions import first_plan, store_plan
from perdure.client.validate import drafted
from perdure.core.items import user_message
from perdure.core.types import EpisodeId
from perdure.journal.episode import EpisodeState
from perdure.journal.journal import Journal
from perdure.journal.memory import MemoryStore
from perdure.journal.record import (
    Seeded,
)
from perdure.recipe.resolve import resolve
from perdure.workers import queues
from tests.support.desktop import desktop_task
from tests.support.folders import EXAMPLES

ROWS = [{"question": f"What is {n} + {n}?", "answer": 2 * n} for n in range(4)]
SOURCE = """
import random
import perdure

class Asks(perdure.Environment):
    def seed(self, task):
        return task["question"]

    def verify(self, task, response):
        return 1

class Dithers(Asks):
    def seed(self, task):
        return task["question"] + random.choice(" !")
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "asks.py").write_text(SOURCE)
    return lambda name="Asks": {"environment": {"type": f"{tmp_path}/asks.py:{name}"}}


async def refusal(recipe, before, after):
    journal, recipe = Journal(MemoryStore()), resolve(recipe).check()
    with drafted(recipe, before) as draft:
        await store_plan(journal, plan := first_plan("r", draft, queues.shared()), draft, None)
    for task in range(plan.tasks):
        question = (await journal.row(plan, task)).fields.get("question")
        seed = Seeded(tools=(), observation=[user_message(question)] if question else [])
        await journal.append(EpisodeState(EpisodeId("r", task, 0)), seed)
    with drafted(recipe, after) as draft:
        try:
            await check_same_tasks(journal, plan, recipe, draft.snapshot.rows(0))
        except perdure.BadInput as error:
            return str(error)
    return ""


@pytest.mark.parametrize(
    "after",
    [
        [ROWS[0] | {"answer": 2}, ROWS[1] | {"answer": 0}, *ROWS[2:]],
        [row | {"answer": str(row["answer"]), "source": "mended"} for row in ROWS],
        [*ROWS, {"question": "A new one?", "answer": 0}],
    ],
)
async def test_answers_that_are_mended_in_place_are_accepted(recipe, after):
    assert await refusal(recipe(), ROWS, after) == ""


@pytest.mark.parametrize(
    ("after", "why"),
    [
        (ROWS[::-1], "looks like task 3, moved"),
        ([row | {"answer": "mended"} for row in ROWS[1:] + ROWS[:1]], "looks like task 1, moved"),
        ([*ROWS[:3], ROWS[0]], "seed now gives another prompt"),
        ([*ROWS[:3], {"question": "Another?", "answer": 6}], "seed now gives another prompt"),
        (ROWS[:3], "Task 3 of the dataset"),
    ],
)
async def test_rows_whose_prompt_comes_from_the_seed_may_not_move(recipe, after, why):
    assert why in await refusal(recipe(), ROWS, after)


async def test_a_random_seed_hides_no_move_and_forbids_no_mend(recipe):
    random.seed(1)
    rows = [{"question": f"{n}?", "answer": n} for n in range(40)]

    assert await refusal(recipe("Dithers"), rows, [row | {"answer": -1} for row in rows]) == ""
    assert "moved" in await refusal(recipe("Dithers"), rows, rows[::-1])


async def test_rows_with_one_prompt_may_not_move_and_instructions_may_not_change():
    asked = {"input": "Add one."}
    rows = [
        {"responses_create_params": asked, "initial_count": n, "expected_count": n} for n in (1, 2)
    ]
    instructed = [
        row | {"responses_create_params": asked | {"instructions": "Be brief."}} for row in rows
    ]

    assert await refusal("counter", rows, [row | {"expected_count": 2} for row in rows]) == ""
    assert "moved" in await refusal("counter", rows, rows[::-1])
    assert "not the task" in await refusal("counter", rows, instructed)


async def test_a_harbor_task_may_change_its_tests_but_not_its_instruction(tmp_path):
    source = EXAMPLES / "mcp-vault"
    before, after = (shutil.copytree(source, tmp_path / name / "task") for name in "ab")
    (after / "tests/test.sh").write_text("echo 1 > /logs/verifier/reward.txt")
    assert await refusal("harbor", before, after) == ""

    (after / "instruction.md").write_text("Do something else.")
    assert "not the task" in await refusal("harbor", before, after)


async def test_desktop_tasks_with_one_instruction_are_told_apart_by_their_ids():
    recipe = {"extends": "osworld", "environment": {"url": "http://127.0.0.1:1"}}
    recipe["agent"] = {"prompt": "builtin"}
    first = desktop_task()

    assert await refusal(recipe, [first], [first | {"source": "mended"}]) == ""
    assert "not the task" in await refusal(recipe, [first], [first | {"id": "another"}])
