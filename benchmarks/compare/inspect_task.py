"""The counter as an Inspect task. It runs in Inspect's environment, beside tasks.jsonl.

As a script, it prints the episodes that the newest log in logs/ scores 1.
"""

from typing import Any

from inspect_ai import Task, task
from inspect_ai.agent import react
from inspect_ai.dataset import Sample, json_dataset
from inspect_ai.log import list_eval_logs, read_eval_log_sample_summaries
from inspect_ai.scorer import Score, Scorer, Target, mean, scorer
from inspect_ai.solver import TaskState, generate, use_tools
from inspect_ai.tool import Tool, tool
from inspect_ai.util import store


@tool
def increment_counter() -> Tool:
    async def execute(count: int) -> str:
        """Add to the counter.

        Args:
            count: How much.
        """
        store().set("added", store().get("added", 0) + count)
        return '{"success": true}'

    return execute


@tool
def get_counter_value() -> Tool:
    async def execute() -> int:
        """Read the counter."""
        return store().get("added", 0)

    return execute


@scorer(metrics=[mean()])
def added_enough() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        return Score(value=int(state.store.get("added", 0) == int(target.text)))

    return score


def sample(row: dict[str, Any]) -> Sample:
    prompt = row["responses_create_params"]["input"][0]["content"]
    return Sample(input=prompt, target=str(row["expected_count"] - row["initial_count"]))


@task
def counter(checkpoints: bool = False) -> Task:
    tools = [increment_counter(), get_counter_value()]
    # The plain loop is the leaner one, but only an agent takes checkpoints.
    agent = react(prompt=None, tools=tools, submit=False)
    solver = agent if checkpoints else [use_tools(tools), generate()]
    return Task(dataset=json_dataset("tasks.jsonl", sample), solver=solver, scorer=added_enough())


if __name__ == "__main__":
    for summary in read_eval_log_sample_summaries(list_eval_logs("logs")[0]):
        if summary.scores and summary.scores["added_enough"].value == 1:
            print(summary.id)
