"""The steps of an agent that owns its loop: open it, wait for its next move, and close it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from temporalio import activity

from perdure.activities.host import WORKER_QUEUE
from perdure.activities.perform import Context, perform
from perdure.activities.resources import EnvironmentSteps
from perdure.agents.external import Exit
from perdure.agents.gateway.gateway import Gateway
from perdure.agents.gateway.session import GatewaySession
from perdure.core.connections import Connections
from perdure.core.errors import Fault, FaultKind, Permanent, Transient
from perdure.core.types import EpisodeId
from perdure.journal.record import AgentAction, AgentMoved, AgentOpened, ExternalSession, Record
from perdure.sandboxes.pools import this_machine
from perdure.workflows.messages import MACHINE_QUEUE, Progress, Step

_QUIET = 120
"""Seconds after which a step ends with no event, so that a crash cannot lose the agent's time."""


class ExternalAgentSteps(EnvironmentSteps):
    def __init__(self, connections: Connections, gateway: Gateway) -> None:
        super().__init__(gateway.journal, connections)
        self._gateway = gateway

    @activity.defn(name="activate")
    async def activate(self, step: Step) -> Progress:
        waited = partial(self._gateway.waited, EpisodeId.parse(step.episode))
        return await perform(
            self.journal, step, self._activate, self._rule_out_a_fault, self.record_loss, waited
        )

    async def open(self, context: Context) -> Record:
        episode, process = context.episode, self.process(context)
        if episode.agent.termination:
            return AgentOpened()
        if episode.environment.stepwise:
            context.external_agent.for_stepwise()
        session = await self._gateway.open(context.plan, episode, episode.position, process.socket)
        started = await process.open(session.access)
        opened = ExternalSession(
            port=session.port,
            recorded=session.recorded,
            unrecorded_effects=started.unrecorded_effects,
            machine=started.machine,
        )
        action = AgentAction(state=started.state)
        return AgentOpened(action=action, external=opened, agent_queues=_here(context))

    async def close(self, context: Context) -> Record:
        """The agent stops first, or it would take the gateway's going for a fault."""
        process = self.process(context)
        try:
            await process.stop(services=context.plan.recipe.agent.stop_services)
        finally:
            await self._gateway.close(context.episode.id, abandon_calls=True)
        row_fields, logs = await process.collect_logs()
        return context.closed(row_fields=row_fields, logs=logs and await context.files.put(logs))

    async def _activate(self, context: Context) -> Record:
        async with self._stopping_if_lost(context):
            return await self._next_move(context)

    async def _rule_out_a_fault(self, context: Context) -> None:
        """Time that ran out while the agent was backing off from a fault is not its doing."""
        if session := self._gateway.session(context.episode.id, context.episode.agent.session or 0):
            async with self._stopping_if_lost(context):
                _raise_its_fault(session, "Its time ran out.")

    @asynccontextmanager
    async def _stopping_if_lost(self, context: Context) -> AsyncIterator[None]:
        try:
            yield
        except Transient as fault:
            if fault.kind in (FaultKind.AGENT_LOST, FaultKind.SESSION_LOST):
                # Its calls in flight go on: the next attempt may want their replies.
                await self._gateway.close(context.episode.id, abandon_calls=False)
                with suppress(Fault):
                    await self.process(context).stop(services=True)
            raise

    async def _next_move(self, context: Context) -> Record:
        episode, process = context.episode, self.process(context)
        assert episode.agent.session is not None
        if not (session := self._gateway.session(episode.id, episode.agent.session)):
            await process.reattach()
            session = await self._gateway.open(
                context.plan, episode, episode.agent.session, process.socket
            )
        if episode.agent.queues != (here := _here(context)):
            return AgentMoved(agent_queues=here)
        turn = session.turn = session.turn or asyncio.create_task(process.run(session.access))
        if event := await session.next_event(episode, _QUIET):
            return event
        if not turn.done():
            return AgentMoved()
        if turn.exception():
            session.turn = None
        exit = turn.result()
        action = AgentAction(termination=await _ending(exit, session), state=exit.state)
        return AgentMoved(action=action, exit_status=exit.status, response=exit.response)


def _here(context: Context) -> tuple[str, ...]:
    return () if context.plan.queues.private else (WORKER_QUEUE, MACHINE_QUEUE + this_machine())


def _raise_its_fault(session: GatewaySession, said: str) -> None:
    if isinstance(session.fault, Permanent):
        raise session.fault
    if session.fault:
        raise Transient(FaultKind.AGENT_LOST, f"It stopped after a fault: {session.fault} {said}")


async def _ending(exit: Exit, session: GatewaySession) -> str:
    """Raises a fault unless the agent's end was of its own making."""
    _raise_its_fault(session, exit.said)
    if exit.killed:
        raise Transient(FaultKind.AGENT_LOST, exit.said)
    # Whatever its status: many an agent catches the error, and exits with 0.
    if session.interrupted or await session.held_up():
        raise Transient(
            FaultKind.AGENT_LOST, f"The gateway had been out of reach, or held up. {exit.said}"
        )
    if exit.failed and session.refusal:
        return session.refusal
    if exit.fault and not (exit.fault.kind == FaultKind.AGENT_NOT_STARTED and session.heard):
        raise exit.fault
    if exit.termination == "completed" and session.reply_ending:
        return session.reply_ending
    return exit.termination
