"""The words on an episode's timeline. The Temporal UI puts them after each step's name."""

from perdure.core.types import StepName
from perdure.workflows.messages import Progress


def label(step: StepName, at: Progress) -> str | None:
    labels: dict[StepName, str | None] = {
        "seed": "state lost" if at.lost else f"retry {at.round}" if at.round else None,
        "model": f"turn {at.turns + 1}",
        "tool": at.next_tool,
        "close_agent": at.termination,
        "outcome": ending(at),
    }
    return labels.get(step)


def ending(at: Progress) -> str:
    if at.failure:
        return f"failed at {at.failure.step}, {at.failure.kind}"
    return at.outcome if at.reward is None else f"{at.outcome}, reward {at.reward:g}"
