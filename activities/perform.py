"""What all steps share: find the record, or else do the work and write it."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

from cachetools import TTLCache
from structlog.contextvars import bound_contextvars
from temporalio.exceptions import ApplicationError

from perdure.activities import causes
from perdure.activities.attempt import Attempt, OutOfTime, heartbeat, worker_is_stopping
from perdure.activities.measure import count_step, occupying_a_slot
from perdure.activities.progress import excerpt, progress_of
from perdure.agents.agent import AgentPlugin, agent_of
from perdure.agents.external import ExternalAgent
from perdure.core import keys, telemetry
from perdure.core.errors import (
    BadInput,
    Fault,
    FaultKind,
    MissingRecord,
    PerdureError,
    Permanent,
    Transient,
    Unavailable,
)
from perdure.core.log import log
from perdure.core.plugins import plugin_fault
from perdure.core.text import redact
from perdure.core.types import CLOSING_STEPS, EpisodeId, Failure, Json
from perdure.environments.backend import Session, session_of
from perdure.journal.episode import EpisodeState
from perdure.journal.files import Files
from perdure.journal.journal import Journal
from perdure.journal.keyless import keyless
from perdure.journal.lifecycle import closing_due, next_step
from perdure.journal.plan import Plan, Row
from perdure.journal.record import (
    OUT_OF_TIME,
    AgentAction,
    AgentClosed,
    AgentMoved,
    Received,
    Record,
    Replied,
    ResourcesClosed,
    ToolRan,
)
from perdure.recipe import secrets
from perdure.recipe.schema import Recipe
from perdure.recipe.variables import variable
from perdure.workflows.messages import Progress, RetryCounts, Step

# A full disk stops Temporal too, so an attempt that holds finished work may be given up for lost.
_unwritten: TTLCache[tuple[EpisodeId, str, str], Record] = TTLCache(10_000, ttl=3600)
T = TypeVar("T")
MAX_MISSES = 30
"""A record that shared workers miss so many times is lost, and not just absent from a copy."""
_CLOSES = {"close_agent": "the agent", "close_resources": "the resources"}
_AGENT_RECORDS: dict[str, type[AgentMoved | Replied | ToolRan]] = {
    "activate": AgentMoved,
    "model": Replied,
    "tool": ToolRan,
}


class Paused(Exception):
    """Raised by a step that may not begin now. It leaves no record, and is no retry."""


@dataclass(frozen=True)
class Context:
    """What a step has to work with."""

    step: Step
    plan: Plan
    stored: Row
    episode: EpisodeState
    files: Files
    maybe_repeat: bool
    """Whether an earlier attempt may have done some of the work."""

    @property
    def row(self) -> Json:
        return self.stored.fields

    @property
    def agent(self) -> AgentPlugin:
        agent = agent_of(self.plan.recipe, self.plan.prompt)
        return agent.for_stepwise() if self.episode.environment.stepwise else agent

    @property
    def external_agent(self) -> ExternalAgent:
        return cast(ExternalAgent, agent_of(self.plan.recipe, self.plan.prompt))

    @property
    def session(self) -> Session:
        session = session_of(self.plan, self.stored, self.episode, self.files, self.maybe_repeat)
        state = keys.restored(session.state, partial(variable, key="The environment's state"))
        return replace(session, state=state)

    def closed(self, **fields: Any) -> Record:
        """Give the record of a step that closes the agent or the resources."""
        if self.step.name == "close_resources":
            return ResourcesClosed(failure=self.step.failure, **fields)
        skip = self.plan.recipe.skip_verification
        return AgentClosed(failure=self.step.failure, unverified=skip, **fields)


Work: TypeAlias = Callable[[Context], Coroutine[Any, Any, Record]]
OnTimeout: TypeAlias = Callable[[Context], Awaitable[None]]
OnFault: TypeAlias = Callable[[Context, Fault], Record | None]


async def perform(
    journal: Journal,
    step: Step,
    work: Work,
    on_timeout: OnTimeout | None = None,
    on_fault: OnFault | None = None,
    waited: Callable[[], float] = float,
) -> Progress:
    """`on_timeout` may raise a fault that better explains why the time ran out.

    `on_fault` may give a record to write in place of another attempt.
    """
    id, attempt = EpisodeId.parse(step.episode), Attempt(step, waited)
    files = journal.files(id.run)
    with bound_contextvars(run=id.run, episode=step.episode, step=step.name), occupying_a_slot():
        try:
            with heartbeat(attempt.details):
                plan = await journal.plan(id.run, step.revision)
                secrets.watch(plan.recipe)
                episode = await _read(journal, plan, id, step, attempt)
                if step.failure:
                    failure = await causes.with_cause(files, episode, step.failure)
                    step = step.model_copy(update={"failure": failure})
                while _still_to_do(step, episode) and not attempt.left_to_queue:
                    row = await journal.row(plan, id.task)
                    context = Context(step, plan, row, episode, files, attempt.maybe_repeat)
                    held = _unwritten.get((id, episode.digest, step.name))
                    record = held or await _record(attempt, context, work, on_timeout, on_fault)
                    episode = await _append(journal, attempt, episode, record)
                    attempt.settle()
                progress = progress_of(episode)
        except Paused:
            # The workflow takes the step again, once it too has heard that the pause is over.
            await asyncio.sleep(0.25)
            return progress_of(episode)
        except asyncio.CancelledError:
            if worker_is_stopping():
                attempt.count(wait=True)
            raise
        except Exception as error:
            raise await _reported(attempt, files, _as_fault(error)) from None
        if _still_to_do(step, episode):
            setbacks = RetryCounts(unheard=step.taken_over)
            raise ApplicationError("Left to the queue.", setbacks, type="left_to_queue")
        if episode.last and log.isEnabledFor(logging.INFO):
            seconds = round(attempt.seconds, 3)
            log.info("step done", seconds=seconds, preview=excerpt(episode.last))
        return progress


async def _read(
    journal: Journal, plan: Plan, id: EpisodeId, step: Step, attempt: Attempt
) -> EpisodeState:
    episode = await journal.episode(id, step.call)
    try:
        journal.check_position(episode, step.position, step.digest)
    except MissingRecord as missing:
        # An episode that is being closed must end, even if the record is gone for good.
        if plan.queues.private or step.failure or attempt.retries >= MAX_MISSES:
            raise
        raise BadInput(
            f"If its journal is a copy, give it the run's own. If not: {missing}"
        ) from None
    return episode


def _still_to_do(step: Step, episode: EpisodeState) -> bool:
    """Closing takes the next free position, and so fences off any step that is running late."""
    if step.name in CLOSING_STEPS:
        return episode.round <= step.round and closing_due(step.name, next_step(episode))
    unread = isinstance(episode.last, Received) and episode.position == step.position + 1
    return episode.position == step.position or unread


async def _record(
    attempt: Attempt,
    context: Context,
    work: Work,
    on_timeout: OnTimeout | None,
    on_fault: OnFault | None,
) -> Record:
    step = context.step
    # What a seed is creating can be closed only once the seed has said what it is.
    patience = context.plan.recipe.limits.cleanup if step.name == "seed" else 0
    try:
        try:
            record = await attempt.timed(lambda: _blaming_plugins(work, context), patience)
        except OutOfTime:
            if on_timeout and step.budget.seconds > 0:
                await on_timeout(context)
            if step.budget.limit != "agent":
                raise _timeout(step, context.plan.recipe) from None
            record = _AGENT_RECORDS[step.name](action=AgentAction(termination=OUT_OF_TIME))
    except Fault as fault:
        if fault.logs:
            await context.files.put(fault.logs)
        if instead := on_fault and on_fault(context, fault):
            record = instead
        elif step.name in _CLOSES and attempt.final(fault):
            # Trouble in closing is reported, and never costs a score.
            what = f"{_CLOSES[step.name]}: {attempt.failure(fault).cause}"
            log.error("may be left open", cause=what)
            record = context.closed(left_open=what)
        else:
            raise
    seconds, retries, crashes = attempt.unrecorded()
    spent = {"seconds": round(record.seconds + seconds, 4), "retries": retries, "crashes": crashes}
    return keyless(record, context.episode).model_copy(update=spent)


async def _blaming_plugins(work: Work, context: Context) -> Record:
    try:
        return await work(context)
    except Exception as error:
        if not isinstance(error, PerdureError) and (fault := plugin_fault(error)):
            raise fault from None
        raise


async def _append(
    journal: Journal, attempt: Attempt, episode: EpisodeState, record: Record
) -> EpisodeState:
    """The work is paid for, so hold on to it for as long as the journal cannot be written."""
    key = episode.id, episode.digest, record.step
    record = record.model_copy(update={"parent": episode.digest})

    async def append() -> EpisodeState:
        try:
            with telemetry.JOURNAL_WRITE.time():
                return await journal.append(episode, record)
        except OSError:
            _unwritten[key] = record
            raise

    longer = await _insisting(attempt, journal.store.url, append)
    _unwritten.pop(key, None)
    if longer.last == record:
        count_step(record, longer)
    return longer


async def _insisting(attempt: Attempt, url: str, write: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await write()
        except OSError as error:
            cause = redact(f"The journal at {url} cannot be written: {error}")
            # Only a queued step can tell `status` what it waits for.
            if attempt.local:
                raise Unavailable(FaultKind.JOURNAL_UNAVAILABLE, cause) from None
            if not attempt.stalled:
                log.error("waiting for the journal", cause=cause)
            attempt.stalled = cause
            await asyncio.sleep(1)


async def _reported(attempt: Attempt, files: Files, fault: Fault) -> ApplicationError:
    """The fault in Temporal's terms, with its cause left in the journal."""
    if fault.kind in causes.OWN_WORDS:
        return attempt.report(fault)
    put_away, said = partial(causes.put_away, files, attempt.failure(fault)), fault.kind
    try:
        with heartbeat(attempt.details):
            if attempt.final(fault):
                said = await _insisting(attempt, files.store.url, put_away)
            else:
                # Only `status` reads this one, which is no reason to hold up the next try.
                with suppress(OSError):
                    said = await put_away()
    except Unavailable as unwritable:
        return attempt.report(unwritable)
    error = attempt.report(fault)
    details = (
        detail.model_copy(update={"cause": said}) if isinstance(detail, Failure) else detail
        for detail in error.details
    )
    return ApplicationError(
        said,
        *details,
        type=error.type,
        non_retryable=error.non_retryable,
        next_retry_delay=error.next_retry_delay,
    )


def _timeout(step: Step, recipe: Recipe) -> Fault:
    limit = step.budget.limit
    cause = f"It reached limits.{limit} during its {step.name} step."
    if limit == "verify" and recipe.concurrency < recipe.repeats:
        cause += " A verifier that waits for all of a task's repeats needs as much concurrency."
    if limit in ("episode", "cleanup"):
        return Permanent(FaultKind(f"{limit}_time_limit"), cause)
    return Transient(FaultKind(f"{step.name}_timeout"), cause)


def _as_fault(error: Exception) -> Fault:
    if isinstance(error, Fault):
        return error
    if isinstance(error, BadInput):
        return Unavailable(FaultKind.WRONG_WORKER, f"This worker cannot take the step. {error}")
    if isinstance(error, OSError):
        return Unavailable(FaultKind.JOURNAL_UNAVAILABLE, f"The journal cannot be read: {error}")
    log.error("bug in Perdure", trace="".join(traceback.format_exception(error)))
    return Transient(FaultKind.INTERNAL_ERROR, f"{type(error).__name__}: {error}")
