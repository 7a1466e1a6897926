import pytest

from perdure.core.reply import Reply
from perdure.core.types import EpisodeId, Failure, ToolCall, Verdict
from perdure.journal import record as r
from perdure.journal.inherit import folded
from perdure.journal.lifecycle import closing_steps, next_step

CALL = ToolCall(call_id="c", name="f", arguments="{}")
FAILURE = Failure(step="model", kind="k", cause="c")
OPEN = [r.Seeded(tools=()), r.AgentOpened()]
CALLED = [*OPEN, r.Replied(action=r.AgentAction(calls=[CALL, CALL]))]
DONE = [*OPEN, r.Replied(action=r.AgentAction(termination="completed"))]
SCORED = [r.AgentClosed(), r.Verified(verdict=Verdict(1)), r.ResourcesClosed(), r.Ended()]
LOST = r.Lost(step="tool", fault="k", cause="c", remedy="replay")
TROUBLE = r.ToolRan(trouble=r.Trouble(cause="c", episodes=1))
FAILED = [r.AgentClosed(failure=FAILURE), r.ResourcesClosed(), r.Ended()]

ORDER = {
    "new": ([], "seed"),
    "seeded": (OPEN[:1], "open_agent"),
    "opened": (OPEN, "model"),
    "an external agent": ([OPEN[0], r.AgentOpened(external=r.ExternalSession())], "activate"),
    "an unread reply": ([*OPEN, r.Received(items=(), reply=Reply(raw={}, details={}))], "model"),
    "one call of two": ([*CALLED, r.ToolRan()], "tool"),
    "both calls": ([*CALLED, r.ToolRan(), r.ToolRan()], "model"),
    "the last turn's calls": ([*OPEN, r.Replied(action=r.AgentAction((), [CALL], "end"))], "tool"),
    "out of time": (
        [*CALLED, r.ToolRan(action=r.AgentAction((), (), r.OUT_OF_TIME))],
        "close_agent",
    ),
    "finished": (DONE, "close_agent"),
    "closed": ([*DONE, SCORED[0]], "verify"),
    "not to be verified": ([*DONE, r.AgentClosed(unverified=True)], "close_resources"),
    "verified": ([*DONE, *SCORED[:2]], "close_resources"),
    "released": ([*DONE, *SCORED[:3]], "outcome"),
    "scored": ([*DONE, *SCORED], None),
    "scored with a tool that never worked": ([*CALLED, TROUBLE, *SCORED], "seed"),
    "failing": ([*OPEN, FAILED[0]], "close_resources"),
    "failed": ([*OPEN, *FAILED], "seed"),
    "retried": ([*CALLED, *FAILED, r.Seeded(), r.AgentOpened()], "tool"),
    "lost": ([*CALLED, LOST], "seed"),
    "rebuilt": ([*CALLED, LOST, r.Seeded(rebuilt=True)], "tool"),
    "restarted": ([*CALLED, LOST, r.Seeded(restarted=True, tools=()), r.AgentOpened()], "model"),
    "forked": ([*OPEN, r.Branched(source="p", turn=0), r.Seeded()], "open_agent"),
    "graded again": ([*DONE, r.Branched(source="p"), r.Seeded()], "verify"),
}


@pytest.mark.parametrize(("records", "step"), ORDER.values(), ids=ORDER)
def test_the_step_that_follows(records, step):
    assert next_step(folded(EpisodeId("run", 0, 0), records)) == step


@pytest.mark.parametrize(
    ("due", "lost", "left"),
    [
        ("model", None, 3),
        ("seed", "tool", 3),
        ("seed", None, 2),
        ("verify", None, 2),
        (None, None, 0),
    ],
)
def test_what_is_left_to_close(due, lost, left):
    assert closing_steps(due, lost) == ["close_agent", "close_resources", "outcome"][3 - left :]
