"""Plans of faults. Each fault names the event that sets it off, so timing changes no plan."""

import itertools
import random
from dataclasses import dataclass

STEPS = (
    "seed",
    "open_agent",
    "model",
    "tool",
    "close_agent",
    "verify",
    "close_resources",
    "outcome",
)
MOMENTS = ("writing", "recorded")
KILLS = ("kill worker", "kill command", "kill server", "kill all", "kill resume")


@dataclass(frozen=True)
class Fault:
    action: str
    kind: str
    """The kind of step, or "log" for the dispatcher's own record."""
    moment: str
    """It "began" its work, is "writing" its record, has "recorded" it, or the model has "sampled"."""


EVERY_STEP = [Fault("kill worker", *at) for at in itertools.product([*STEPS, "log"], MOMENTS)]
OTHERS = [
    Fault("lose reply", "model", "sampled"),
    Fault("lose reply", "tool", "recorded"),
    Fault("lose reply", "log", "recorded"),
    Fault("fill disk", "model", "writing"),
]
FREEZES = [
    Fault("freeze", "seed", "began"),
    Fault("freeze", "model", "writing"),
    Fault("freeze", "tool", "writing"),
    Fault("thaw in call", "model", "writing"),
    Fault("freeze", "log", "writing"),
]


def kills(seed, actions):
    """Each action, at a moment drawn from the seed."""
    draw = random.Random(seed)
    points = [(fault.kind, fault.moment) for fault in EVERY_STEP]
    points += [(kind, "began") for kind in ("seed", "model", "tool", "verify", "close_resources")]
    return [Fault(action, *draw.choice(points)) for action in actions]


def shuffled(seed, faults):
    return random.Random(seed).sample(faults, len(faults))
