"""Telling a tool that has never once worked from a model's mistakes, by a run's log alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure.core.errors import FaultKind
from perdure.core.types import Failure
from perdure.journal.plan import Plan
from perdure.journal.record import Trouble
from perdure.journal.run import STREAK, Entry, Result, RunState
from perdure.recipe.schema import Recipe
from perdure.workers import queues
from tests.support.plugins import TRAITS

CAUSE = "divide() raised TypeError: no (calc.py, line 7)"
FAULT = Failure(step="tool", kind="environment_error", cause=CAUSE)


def run_of(tasks):
    recipe = Recipe(environment={"type": "counter"})
    plan = Plan(
        run="r", recipe=recipe, traits=TRAITS, pages=(), tasks=tasks, queues=queues.shared()
    )
    return RunState(plan)


def play(state, story):
    """One at a time, a letter a task: the tool raises, works, is not called, or meets a fault."""
    log = []
    while state.running or not state.over:
        new = (slot for n in range(len(story)) if (slot := (n, 0)) not in state.results)
        slot = next(iter(state.requeued), None) or next(new)
        state.apply(started := Entry(started=[slot]))
        fields = {
            "r": {"reward": 0, "troubles": {"divide": Trouble(cause=CAUSE, episodes=len(story))}},
            "w": {"reward": 1, "tools_worked": ("divide",)},
            "-": {"reward": 0},
            "f": {"failure": FAULT},
        }[story[slot[0]]]
        result = Result(slot, state.running[slot], slot[0], 0, "completed", **fields)
        state.apply(ended := Entry(ended=[result]))
        log += [started, ended]
    return log


def rewards(state):
    return [state.results[slot].reward for slot in sorted(state.results)]


@pytest.mark.parametrize(
    "story", ["r", "rr", "rrrw", "r" * (STREAK - 1) + "w", "rr---", "w" + "r" * 40]
)
def test_mistakes_are_scored_and_halt_nothing(story):
    play(state := run_of(len(story)), story)

    assert (state.suspect, rewards(state)) == (None, [int(letter == "w") for letter in story])
    assert len(state.arrivals) == len(story)


@pytest.mark.parametrize(
    ("story", "played"), [("rrr", 3), ("r-rr", 4), ("rrr-----", 8), ("r" * 40, 16), ("r-" * 40, 31)]
)
def test_a_tool_that_never_works_halts_the_run_and_leaves_no_zero(story, played):
    play(state := run_of(len(story)), story)

    assert state.suspect.kind == FaultKind.TOOL_NEVER_WORKED and CAUSE in state.suspect.cause
    assert rewards(state) == [None if letter == "r" else 0 for letter in story[:played]]
    assert len(state.arrivals) == played and all(map(state.stands, state.arrivals))

    state.apply(Entry(command="retry"))
    play(state, story.replace("r", "w"))
    assert (state.suspect, rewards(state)) == (None, [int(letter == "r") for letter in story])


def troubled(state, slot):
    troubles = {"divide": Trouble(cause=CAUSE, episodes=state.plan.tasks)}
    return Result(slot, state.running[slot], slot[0], 0, "completed", 0, troubles=troubles)


def test_a_mended_tool_does_not_release_the_zeros_from_before_the_mend():
    (state := run_of(4)).apply(Entry(started=[(0, 0), (1, 0), (2, 0)]))
    state.apply(Entry(ended=[troubled(state, (0, 0))]))
    state.apply(Entry(command="retry"))
    state.apply(Entry(ended=[Result((1, 0), 0, 1, 0, "completed", 1, tools_worked=("divide",))]))
    state.apply(Entry(ended=[troubled(state, (2, 0))]))
    play(state, "wwww")

    assert rewards(state) == [1, 1, 1, 1]


def test_cancelling_makes_no_held_zero_final():
    (state := run_of(4)).apply(Entry(started=[(0, 0)]))
    state.apply(Entry(ended=[troubled(state, (0, 0))]))
    state.apply(Entry(command="cancel"))

    assert [result.termination for result in state.arrivals] == [FaultKind.TOOL_NEVER_WORKED]


def test_resuming_gets_past_a_long_row_of_true_mistakes():
    story = "r" * (STREAK + 4) + "w"
    play(state := run_of(len(story)), story)
    state.apply(Entry(command="resume"))
    play(state, story)

    assert (state.suspect, rewards(state)) == (None, [0] * (STREAK + 4) + [1])


def test_a_tool_that_raises_a_fault_in_every_task_halts_the_run_too():
    play(state := run_of(40), "f" * 40)

    assert (state.suspect, len(state.results)) == (FAULT, STREAK)


@given(st.text("rrrw-f", min_size=1, max_size=40))
def test_a_score_arrives_once_and_stays_even_if_the_run_grows(story):
    log = play(state := run_of(len(story)), story)
    grown = run_of(100)
    for entry in log:
        grown.apply(entry)

    assert grown.arrivals == state.arrivals and all(map(state.stands, state.arrivals))
    assert state.suspect or len(state.arrivals) == len(story)
