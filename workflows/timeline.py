"""The words on an episode's timeline. The Temporal UI puts them after each step's name."""

from perdure.core.types import StepName
from perdure.workflows.messages import Progress, StepInput


def label(step: StepInput, at: Progress) -> str | None:
    alone = step.call is not None or step.earlier or step.report
    labels: dict[StepName, str | None] = {
        "seed": "state lost" if at.lost else f"retry {at.round}" if at.round else None,
        "model": f"turn {at.turns + 1}" if alone else f"from turn {at.turns + 1}",
        "tool": at.next_tool,
        "close_agent": at.termination,
        "close_resources": ending(at),
    }
    return labels.get(step.name)


def ending(at: Progress) -> str:
    if at.failure:
        return f"failed at {at.failure.step}, {at.failure.kind}"
    return at.outcome if at.reward is None else f"{at.outcome}, reward {at.reward:g}"
