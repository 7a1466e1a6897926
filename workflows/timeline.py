"""The words on an episode's timeline in the Temporal UI."""

from perdure.messages import Progress
from perdure.types import StepName


def label(step: StepName, at: Progress) -> str:
    match step:
        case "seed":
            return "restore resources" if at.round else "seed resources"
        case "model":
            return f"model · turn {at.turns + 1}"
        case "tool":
            return f"tool · {at.next_tool}"
        case "close_agent" if at.termination:
            return f"close agent · {at.termination}"
        case "outcome":
            return ending(at)
    return step.replace("_", " ")


def status(at: Progress) -> str:
    if at.failure:
        return "failed"
    return "unverified" if at.reward is None else "masked" if at.masked else "scored"


def ending(at: Progress) -> str:
    if at.failure:
        return f"failed · {at.failure.step} · {at.failure.kind}"
    return status(at) if at.reward is None else f"{status(at)} · reward {at.reward:g}"
