import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
DATASET = Path(__file__).parents[2] / "configs" / "demo.jsonl"
ROWS = [json.loads(line) for line in DATASET.read_text().splitlines()]

# Worked by hand, so rewording a task means solving it again.
SOLUTIONS = {
    "Add 7.": lambda count: count + 7,
    "Add 1250.": lambda count: count + 1250,
    "Subtract 6.": lambda count: count - 6,
    "Raise it by 15.": lambda count: count + 15,
    "Add twelve.": lambda count: count + 12,
    "Add 3, then add 8.": lambda count: count + 3 + 8,
    "Add 40, then subtract 9.": lambda count: count + 40 - 9,
    "5 more guests have arrived. Count them in.": lambda count: count + 5,
    "Add 9, not 90.": lambda count: count + 9,
    "Add 6 boxes of 7 pens, one count for each pen.": lambda count: count + 6 * 7,
    "Read it, then bring it to exactly 50.": lambda count: 50,
    "Read it, then double it.": lambda count: count * 2,
}


def request(row: dict) -> str:
    return row["responses_create_params"]["input"][-1]["content"].removeprefix("Real counter: ")


def test_the_rows_are_distinct() -> None:
    assert sorted(map(request, ROWS)) == sorted(SOLUTIONS)
    assert len({row["task_id"] for row in ROWS}) == len(ROWS)


def test_doing_what_is_asked_scores_and_doing_nothing_does_not() -> None:
    for row in ROWS:
        assert SOLUTIONS[request(row)](row["initial_count"]) == row["expected_count"]
        assert row["initial_count"] != row["expected_count"]
