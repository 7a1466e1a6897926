import pytest

from perdure.core.reply import Reply
from perdure.journal.record import Branch, Loss, Record
from perdure.results.costs import Costs

SEED, TOOL, END = (
    Record(step="seed", tools=()),
    Record(step="tool", seconds=2),
    Record(step="outcome"),
)
MODEL = Record(step="model", reply=Reply(raw={}, details={"usage": {"total_tokens": 10}}))
CRASHED = MODEL.model_copy(update={"crashes": 1, "retries": 1})
LOST = Record(step="tool", lost=Loss(step="tool", kind="k", cause="c", remedy="replay"))


@pytest.mark.parametrize(
    ("records", "bill"),
    [
        ([SEED, MODEL, TOOL, MODEL.model_copy(update={"retries": 2}), END], (0, 0, 0, 0)),
        ([SEED, MODEL, TOOL, CRASHED, TOOL, MODEL, END], (1, 2, 1, 10)),
        (
            [SEED, MODEL, TOOL, MODEL, LOST, Record(step="seed", rebuilt=True), TOOL, END],
            (1, 3, 2, 20),
        ),
        ([SEED, MODEL, TOOL, MODEL, LOST, SEED, MODEL, END], (1, 0, 4, 0)),
        ([SEED, MODEL, END, Record(step="seed"), TOOL, END], (1, 1, 0, 10)),
        (
            [SEED, MODEL, Record(step="seed", branch=Branch(parent="p")), MODEL, CRASHED, END],
            (1, 1, 1, 10),
        ),
    ],
)
def test_the_bill_for_crashes(records, bill):
    (costs := Costs()).add(records)

    assert (costs.interrupted, costs.kept, costs.repeated, costs.tokens_saved) == bill
