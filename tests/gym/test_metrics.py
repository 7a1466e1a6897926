import pytest

from perdure.gym.metrics import aggregate_metrics, summary
from perdure.journal.plan import Plan
from perdure.journal.run import Result, RunState
from perdure.recipe.schema import Recipe
from perdure.types import Failure
from perdure.workers import queues

FAILED = {"failure": Failure(step="seed", kind="boom", cause=""), "termination": "boom"}
MASKED = {"reward": 0, "masked": True}


def state_of(*tasks):
    recipe = Recipe(environment={"type": "counter"}, repeats=4)
    state = RunState(
        Plan(run="r", recipe=recipe, code=None, pages=(), tasks=len(tasks), queues=queues.shared())
    )
    for task, rewards in enumerate(tasks):
        for repeat, given in enumerate(rewards):
            fields = {"termination": "completed", "numbers": {"output_tokens": 10}}
            fields |= given if isinstance(given, dict) else {"reward": given}
            state.results[task, repeat] = Result((task, repeat), 0, task, 0, **fields)
    return state


def test_failed_and_masked_episodes_are_counted_beside_the_mean():
    state = state_of([1, 0, 0, 0], [1, 1, FAILED, MASKED], [MASKED])

    assert summary(state) == {
        "run": "r",
        "episodes": 12,
        "scored": 6,
        "masked": 2,
        "unverified": 0,
        "failed": 1,
        "running": 0,
        "pending": 3,
        "left_open": 0,
        "mean_reward": 0.5,
        "std_reward": pytest.approx(0.3**0.5),
        "pass_at_k": {"1": 0.625, "2": 0.75, "3": 0.75, "4": 1},
        "input_tokens": 0,
        "output_tokens": 90,
        "terminations": {"completed": 8},
        "failures": {"boom": 1},
    }
    [entry] = aggregate_metrics(state)
    assert entry["agent_metrics"]["pass@2/accuracy"] == 75
    assert entry["agent_metrics"]["coverage/fully_masked_tasks"] == 1
    assert entry["agent_metrics"]["mean_across_repeats/mean/reward"] == 0.375
    groups = entry["group_level_metrics"]
    assert [(g["num_rollouts"], g["mean/reward"]) for g in groups] == [(4, 0.25), (2, 1)]


def test_pass_at_k_of_graded_rewards_is_the_best_of_the_first_k():
    assert summary(state_of([0.2, 0.7, 0.4]))["pass_at_k"] == {"1": 0.2, "2": 0.7, "3": 0.7}


def test_with_no_score_there_is_no_mean_rather_than_zero():
    state = state_of([FAILED])

    assert summary(state)["mean_reward"] is None
    assert aggregate_metrics(state)[0]["key_metrics"] == {}
