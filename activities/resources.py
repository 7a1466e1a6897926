"""Seeding, restoring and closing an episode's resources."""

from dataclasses import replace
from typing import Any

from temporalio import activity

from perdure.activities.host import WORKER_QUEUE
from perdure.activities.perform import Context, perform
from perdure.agents.agent import has_finished
from perdure.agents.external import AgentProcess
from perdure.core.connections import Connections
from perdure.core.errors import Exhausted, Fault, FaultKind, NotSent, Transient
from perdure.core.items import user_message
from perdure.core.log import log
from perdure.core.plugins import returned
from perdure.core.text import one_line, redact
from perdure.environments import recovery
from perdure.environments.backend import EnvironmentBackend, SeedResult, backend_of
from perdure.environments.replay import Diverged, replay
from perdure.journal.delta import diff
from perdure.journal.journal import Journal
from perdure.journal.lifecycle import next_step
from perdure.journal.record import Lost, Record, Seeded
from perdure.recipe.rows import params_of
from perdure.workflows.messages import MACHINE_QUEUE, Progress, Step

_EARLIER_SEED = "whatever an earlier attempt at the seed made"


class EnvironmentSteps:
    """The base of the activities that run an environment's code."""

    def __init__(self, journal: Journal, connections: Connections) -> None:
        self.journal, self._connections = journal, connections

    def backend(self, context: Context) -> EnvironmentBackend:
        return backend_of(context.plan.recipe, self._connections)

    def process(self, context: Context) -> AgentProcess:
        agent, backend = context.external_agent, self.backend(context)
        return agent.process(context.plan, context.episode, context.session, backend)

    def record_loss(self, context: Context, fault: Fault) -> Record | None:
        """A step is never tried again on a session that its last try may have changed."""
        step, episode = context.step, context.episode
        if not isinstance(fault, Transient):
            return None
        if step.name in ("open_agent", "activate"):
            if fault.kind not in (FaultKind.AGENT_LOST, FaultKind.SESSION_LOST):
                return None
        elif not self.backend(context).state_lost(context.session, step.name, fault):
            return None
        sent = step.name == "tool" and (context.maybe_repeat or not isinstance(fault, NotSent))
        recovery.check_tries(episode, fault, step.tries)
        plan, finished = context.plan, has_finished(context.plan, episode)
        loss = recovery.loss_of(plan, episode, step.name, fault, sent=sent, finished=finished)
        log.warning("state lost", remedy=loss.remedy, kind=loss.fault, cause=loss.cause)
        return loss


class ResourceSteps(EnvironmentSteps):
    @activity.defn(name="seed")
    async def seed(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._seed)

    @activity.defn(name="close_resources")
    async def close(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._close)

    async def _seed(self, context: Context) -> Record:
        episode = context.episode
        if episode.transcript.tools is None:
            return await self._begin(context)
        # The run has turned its score down, since the agent was given a broken tool.
        if episode.ended and not episode.failure:
            return await self._begin(context, restarted=True)
        if episode.branch and not episode.environment.restored:
            return await self._restore(context) if episode.branch.replay else Seeded()
        if self.backend(context).traits.survives_close:
            lost = episode.environment.lost
            if not (
                lost.remedy == "restart" if lost else recovery.needs_new_agent(episode, "seed")
            ):
                return Seeded()
        elif not episode.begun:
            return await self._begin(context, restarted=True)
        left_open = await self._abandon(context) if episode.environment.lost else None
        record = await self._recover(
            context, episode.environment.lost or _closed_by_its_failure(context)
        )
        return record.model_copy(update={"left_open": left_open or record.left_open})

    async def _begin(self, context: Context, restarted: bool = False) -> Seeded:
        backend = self.backend(context)
        seen = returned(await backend.seed(replace(context.session, state={})), SeedResult, "seed")
        return await self._seeded(
            context,
            seen,
            observation=[user_message(seen.content)] if seen.content else [],
            tools=params_of(context.row).get("tools") or backend.tools,
            environment=diff({}, seen.state),
            restarted=restarted,
        )

    async def _recover(self, context: Context, loss: Lost) -> Seeded:
        episode = context.episode
        if loss.remedy == "replay":
            try:
                return await self._replayed(context, rebuilt=True)
            except Diverged as what:
                plan, finished = context.plan, has_finished(context.plan, episode)
                recovery.check_restart(plan, episode, loss, str(what), finished=finished)
                log.warning("beginning again", cause=what)
        return await self._begin(context, restarted=True)

    async def _restore(self, context: Context) -> Seeded:
        try:
            return await self._replayed(context)
        except Diverged as what:
            raise Exhausted(
                FaultKind.NOT_RESTORED, f"Its environment cannot be restored. {what}"
            ) from None

    async def _replayed(self, context: Context, rebuilt: bool = False) -> Seeded:
        """An episode that is graded again is expected to meet a changed environment."""
        episode, backend = context.episode, self.backend(context)
        records = await self.journal.records(episode.id)
        seen, found = await replay(backend, context.session, records, strict=not episode.regraded)
        delta = diff(episode.environment.state, seen.state)
        return await self._seeded(
            context, seen, environment=delta, rebuilt=rebuilt, difference=found
        )

    async def _seeded(self, context: Context, seen: SeedResult, **fields: Any) -> Seeded:
        tied = self.backend(context).traits.state == "worker"
        await self._close_if_late(context, seen)
        cure = "" if tied or seen.machine else ": name it after self.episode_id"
        # A private queue has but one worker.
        shared = not context.plan.queues.private
        machine = seen.machine and MACHINE_QUEUE + seen.machine
        stray = seen.unlabelled and context.maybe_repeat and (shared or not machine)
        return Seeded(
            stepwise=seen.stepwise,
            sticky_queue=(WORKER_QUEUE if tied else machine) if shared else None,
            agent_limit=seen.agent_limit,
            left_open=_EARLIER_SEED + cure if stray else None,
            **fields,
        )

    async def _abandon(self, context: Context) -> str | None:
        """Close the session that was given up, or say why that failed."""
        try:
            await self.backend(context).close(context.session)
        except Fault as fault:
            return f"a session that was given up: {one_line(redact(str(fault)), 500)}"
        return None

    async def _close_if_late(self, context: Context, seen: SeedResult) -> None:
        """A worker that was frozen may finish a seed after others have closed the episode."""
        if self.backend(context).traits.survives_close:
            return
        now = await self.journal.episode(context.episode.id)
        closed = now.ended or next_step(now) in ("close_resources", "outcome")
        if closed and now.position > context.episode.position:
            await self.backend(context).close(replace(context.session, state=seen.state))

    async def _close(self, context: Context) -> Record:
        try:
            if context.plan.traits.agent.external and not context.episode.branch:
                await context.external_agent.release(context.plan, context.episode)
        finally:
            await self.backend(context).close(context.session)
        return context.closed()


def _closed_by_its_failure(context: Context) -> Lost:
    """For a retry. A tool call that is still due may be one that the failure cut off."""
    plan, episode = context.plan, context.episode
    fault = Fault(FaultKind.SESSION_LOST, "The environment was closed when the episode failed.")
    sent, finished = bool(episode.transcript.pending), has_finished(plan, episode)
    return recovery.loss_of(plan, episode, "seed", fault, sent=sent, finished=finished)
