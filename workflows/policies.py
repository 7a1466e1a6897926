"""Each step's time limit and retries, in one place."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from temporalio.common import Priority, RetryPolicy

from perdure.core.types import AGENT_STEPS, StepName
from perdure.recipe.schema import Limits
from perdure.workflows.messages import Budget, Progress


@dataclass(frozen=True)
class Policy:
    limit: Literal["episode", "seed", "model", "tool", "verify", "cleanup"]
    tries: int
    """How many transient faults end the step. Outages and lost workers do not count."""
    first_wait: float = 0.25
    longest_wait: float = 4

    @property
    def retry(self) -> RetryPolicy:
        # No maximum here: Temporal cannot tell a fault from an outage, so the activity counts.
        return RetryPolicy(
            initial_interval=timedelta(seconds=self.first_wait),
            maximum_interval=timedelta(seconds=self.longest_wait),
        )


POLICIES: dict[StepName, Policy] = {
    "seed": Policy("seed", tries=3),
    "open_agent": Policy("seed", tries=3),
    "activate": Policy("episode", tries=3),
    "model": Policy("model", tries=6, first_wait=0.5, longest_wait=15),
    "tool": Policy("tool", tries=3),
    "close_agent": Policy("cleanup", tries=3),
    "verify": Policy("verify", tries=3),
    "close_resources": Policy("cleanup", tries=3),
    "outcome": Policy("cleanup", tries=10),
}


def priority(step: StepName, run: str, at: Progress) -> Priority:
    """On a crowded queue, episodes under way go before new ones, and runs take turns."""
    new = step in ("seed", "model") and not at.turns
    return Priority(priority_key=4 if new else 3, fairness_key=run[-64:])


def budget(step: StepName, limits: Limits, used: Progress) -> Budget:
    """The tightest limit on the step. Clean-up is outside the episode's, so it always happens."""
    own = POLICIES[step].limit
    # A later seed may have to replay every tool call so far.
    replay = used.agent_seconds if step == "seed" else 0
    budgets = [Budget(seconds=getattr(limits, own) + replay, limit=own)]
    if own != "cleanup":
        budgets.append(Budget(seconds=limits.episode - used.seconds, limit="episode"))
    if step in AGENT_STEPS and (allowed := limits.agent or used.agent_limit):
        budgets.insert(0, Budget(seconds=allowed - used.agent_seconds, limit="agent"))
    return min(budgets, key=lambda budget: budget.seconds)
