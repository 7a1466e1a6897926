import pytest

from perdure.core.reply import Reply
from perdure.journal.record import (
    Branched,
    Ended,
    Lost,
    Replied,
    Seeded,
    ToolRan,
)
from perdure.results.costs import Costs

SEED, TOOL, END = (
    Seeded(tools=()),
    ToolRan(seconds=2),
    Ended(),
)
MODEL = Replied(reply=Reply(raw={}, details={"usage": {"total_tokens": 10}}))
CRASHED = MODEL.model_copy(update={"crashes": 1, "retries": 1})
LOST = Lost(step="tool", fault="k", cause="c", remedy="replay")


@pytest.mark.parametrize(
    ("records", "bill"),
    [
        ([SEED, MODEL, TOOL, MODEL.model_copy(update={"retries": 2}), END], (0, 0, 0, 0)),
        ([SEED, MODEL, TOOL, CRASHED, TOOL, MODEL, END], (1, 2, 1, 10)),
        (
            [SEED, MODEL, TOOL, MODEL, LOST, Seeded(rebuilt=True), TOOL, END],
            (1, 3, 2, 20),
        ),
        ([SEED, MODEL, TOOL, MODEL, LOST, SEED, MODEL, END], (1, 0, 4, 0)),
        ([SEED, MODEL, END, Seeded(), TOOL, END], (1, 1, 0, 10)),
        (
            [SEED, MODEL, Branched(source="p"), MODEL, CRASHED, END],
            (1, 1, 1, 10),
        ),
    ],
)
def test_the_bill_for_crashes(records, bill):
    (costs := Costs()).add(records)

    assert (costs.interrupted, costs.kept, costs.repeated, costs.tokens_saved) == bill
