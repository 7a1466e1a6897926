"""The checker passes a clean story, and objects to each way of spoiling it."""

import pytest

from tests.crash.checker import check

pytestmark = pytest.mark.slow
FAULT = [{"what": "fault"}, {"what": "healed"}]


def event(what, **fields):
    return {"what": what, "task": 0, "pid": 1, **fields}


def began(step):
    return event("began", step=step)


def story(after_sample=(), after_record=(), state=("a",), reward=1, closed=True):
    return [
        began("seed"),
        event("opened"),
        began("model 1"),
        event("sampled", step="model 1", sample="a", history=[]),
        *after_sample,
        event("recorded", step="model 1"),
        *after_record,
        began("tool 1"),
        began("model 2"),
        event("sampled", step="model 2", sample="b", history=["a"]),
        event("verified", state=list(state), reward=reward),
        *[event("closed")] * closed,
    ]


def row(reward=1, call="a", result=None, **about):
    about = {"termination": "completed", "turns": 2} | about
    output = [
        {"type": "function_call", "call_id": call},
        {"type": "function_call_output", "output": result or call},
        {"type": "message", "content": [{"text": "b"}]},
    ]
    return {"number": 0, "reward": reward, "response": {"output": output}, "perdure": about}


AGAIN = [began("model 1"), event("sampled", step="model 1", sample="c", history=[])]
THAWED = [{"what": "fault"}, {"what": "thawed", "pid": 1}]
CASES = {
    "clean": (story(), [row()], set()),
    "the step in flight, again": (story(after_sample=FAULT + AGAIN), [row()], set()),
    "a frozen worker wakes": (story(after_record=THAWED + AGAIN), [row()], set()),
    "it goes on beside its successor": (story(after_record=[event("held")]), [row()], {"doubled"}),
    "a leak that is reported": (story(closed=False), [row(left_open=["it"])], set()),
    "a missing row": (story(), [], {"lost"}),
    "two rows": (story(), [row(), row()], {"doubled"}),
    "a stranger's row": (story(), [row(), row() | {"number": 9}], {"doubled"}),
    "a false zero": (story(), [row(reward=0)], {"mis-scored"}),
    "a failure": (story(), [{"number": 0, "perdure": {}}], {"mis-scored"}),
    "a reward that no verifier gave": (story(reward=0), [row()], {"mis-scored"}),
    "a doubled effect": (story(state="aa"), [row()], {"mis-scored"}),
    "a lost effect": (story(state=""), [row()], {"mis-scored"}),
    "two samples spliced": (story(FAULT + AGAIN, state="c"), [row(call="c")], {"mis-scored"}),
    "a recorded step, again": (story(after_record=FAULT + AGAIN), [row()], {"repeated"}),
    "an earlier step, again": (story(after_record=[*FAULT, began("seed")]), [row()], {"repeated"}),
    "a retry with no fault": (story(after_sample=AGAIN), [row()], {"wasted"}),
    "a fault from before it began": (FAULT + story(after_sample=AGAIN), [row()], {"wasted"}),
    "two retries for one fault": (story(after_sample=FAULT + AGAIN * 2), [row()], {"wasted"}),
    "twice, by one that woke": (story(after_sample=THAWED + AGAIN * 3), [row()], {"wasted"}),
    "twice, beside one that woke": (
        story(after_sample=[{"what": "fault"}, {"what": "thawed", "pid": 2}, *AGAIN * 2]),
        [row()],
        {"wasted"},
    ),
    "a wrong tool result": (story(), [row(result="z")], {"mis-scored"}),
    "a false ending": (story(), [row(termination="max_turns")], {"mis-scored"}),
    "a wrong count of turns": (story(), [row(turns=3)], {"mis-scored"}),
    "closed before verified": (story(after_record=[event("closed")]), [row()], {"mis-scored"}),
    "a false alarm": (story(), [row(left_open=["it"])], {"left open"}),
    "a leak": (story(closed=False), [row()], {"left open"}),
    "a seed after the close": ([*story(), event("opened")], [row()], {"left open"}),
}


@pytest.mark.parametrize(("ledger", "rows", "problems"), CASES.values(), ids=CASES)
def test_the_checker(ledger, rows, problems):
    assert set(check(ledger, rows, {0: 1}).problems) == problems


def test_it_counts_answers_that_were_paid_for_again():
    report = check(story(after_sample=FAULT + AGAIN), [row()], {0: 1})

    assert (report.faults, report.exposed, report.paid_again) == (1, 1, 1)
