"""What to do when an environment's state is lost: rebuild, restart or fail."""

from typing import Literal

from perdure.core.errors import Exhausted, Fault, FaultKind
from perdure.core.text import printable, redact, shorten
from perdure.core.types import StepName
from perdure.journal.episode import EpisodeState
from perdure.journal.plan import Plan
from perdure.journal.record import OUT_OF_TIME, Lost

MAX_LOSSES = 10
"""After this many losses with no progress between, the call itself probably kills the server."""


def loss_of(
    plan: Plan,
    episode: EpisodeState,
    step: StepName,
    fault: Fault,
    *,
    sent: bool,
    finished: bool,
) -> Lost:
    """Choose a loss's remedy, or raise Exhausted. With `sent`, an unrecorded call may have run."""
    spec, fixed = plan.recipe.environment, plan.traits.environment.fixed
    untouched = not (episode.environment.touched or sent)
    remedy: Literal["replay", "restart", "fail"] = "replay" if untouched else spec.recovery
    if needs_new_agent(episode, step) or (fixed and remedy == "replay"):
        remedy = "restart"
    cause = shorten(printable(redact(str(fault))), 1500)
    if remedy == "fail":
        raise Exhausted(fault.kind, f"{cause} `environment.recovery: fail` forbids a replay.")
    loss = Lost(step=step, fault=fault.kind, cause=cause, remedy=remedy)
    if remedy == "restart":
        check_restart(plan, episode, loss, finished=finished)
    return loss


def needs_new_agent(episode: EpisodeState, step: StepName) -> bool:
    """Say whether an external agent was lost before it ended, or did what no replay can redo."""
    gone = step in ("activate", "seed") and not episode.agent.termination
    return bool((opened := episode.agent.external) and (gone or opened.unrecorded_effects))


def check_tries(episode: EpisodeState, fault: Fault, tries: int) -> None:
    """Raise Exhausted after too many attempts. Each has a new session, so Temporal cannot count."""
    kinds = (*episode.environment.losses, fault.kind)
    if len(kinds) >= MAX_LOSSES or len(kinds) - kinds.count(FaultKind.SESSION_LOST) >= tries:
        raise Exhausted(
            fault.kind, f"{fault} That makes {len(kinds)} tries, each in a new session."
        )


def check_restart(
    plan: Plan, episode: EpisodeState, loss: Lost, why: str = "", *, finished: bool
) -> None:
    """Raise Exhausted unless the episode may restart. Only a retry has a loss at the seed.

    `finished` means that the agent has given its answer, or has ended in some other way.
    """
    spec, fixed = plan.recipe.environment, plan.traits.environment.fixed
    kinds = (*episode.environment.losses, loss.fault)
    out_of_time = episode.agent.termination == OUT_OF_TIME or FaultKind.TOOL_TIMEOUT in kinds
    if episode.branch:
        reason = "It was made from another episode, so it cannot begin again."
    elif fixed and not _retried_after_a_loss(episode):
        reason = f"A {fixed} may still be as it was left. Reset it, and use `perdure retry`."
    elif spec.recovery == "fail":
        reason = "`environment.recovery: fail` forbids a restart."
    elif loss.step == "verify" and loss.fault != FaultKind.SESSION_LOST:
        reason = "A verifier's fault earns no second sample, short of `perdure retry`."
    elif loss.step != "seed" and out_of_time:
        reason = "A call that ran out of time earns no second sample, short of `perdure retry`."
    # A fixed environment gets this far only on a retry, which finds its loss at a later step.
    elif loss.step != "seed" and finished and not fixed:
        reason = "An agent that has finished earns no second sample, short of `perdure retry`."
    elif episode.tally.restarts >= spec.max_restarts * (episode.round + 1):
        reason = "It has had its environment.max_restarts."
    else:
        return
    raise Exhausted(loss.fault, " ".join(filter(None, (loss.cause, why, reason))))


def _retried_after_a_loss(episode: EpisodeState) -> bool:
    kinds = [failure.kind for failure in episode.tally.earlier_failures]
    return episode.tally.restarts < kinds.count(FaultKind.SESSION_LOST)
