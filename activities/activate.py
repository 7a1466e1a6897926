"""The steps of an agent that owns its loop: open it, wait for its next move, and close it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from temporalio import activity

from perdure.activities.host import WORKER_QUEUE
from perdure.activities.perform import Context, perform
from perdure.activities.resources import EnvironmentSteps
from perdure.agents.external import AGENT_LOST, NOT_STARTED, Exit
from perdure.agents.gateway.gateway import Gateway
from perdure.agents.gateway.session import GatewaySession
from perdure.core.connections import Connections
from perdure.core.errors import LOST, Fault, Permanent, Transient
from perdure.core.types import EpisodeId
from perdure.journal.record import Record
from perdure.sandboxes.pools import this_machine
from perdure.workflows.messages import MACHINE_QUEUE, Progress, Step

_QUIET = 120
"""Seconds after which a step ends with no news, so that a crash cannot lose the agent's time."""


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
        if episode.termination:
            return context.record()
        if episode.stepwise:
            context.external_agent.for_stepwise()
        desk = await self._gateway.open(context.plan, episode, episode.position, process.socket)
        state = await process.open(desk.access)
        state |= {"detached": True, "port": desk.port, "recorded": desk.recorded}
        return context.record(agent=state, agent_hosts=_here(context))

    async def close(self, context: Context) -> Record:
        """The agent stops first, or it would take the gateway's going for news."""
        process = self.process(context)
        try:
            await process.stop(services=context.plan.recipe.agent.stop_services)
        finally:
            await self._gateway.close(context.episode.id, abandon_calls=True)
        state, logs = await process.collect_logs()
        return context.record(
            agent=context.episode.agent | state | {"closed": True},
            agent_logs=await context.files.put(logs) if logs else None,
        )

    async def _activate(self, context: Context) -> Record:
        async with self._stopping_if_lost(context):
            return await self._next_move(context)

    async def _rule_out_a_fault(self, context: Context) -> None:
        """Time that ran out while the agent was backing off from a fault is not its doing."""
        if desk := self._gateway.desk(context.episode.id, context.episode.attempt or 0):
            async with self._stopping_if_lost(context):
                _raise_its_fault(desk, "Its time ran out.")

    @asynccontextmanager
    async def _stopping_if_lost(self, context: Context) -> AsyncIterator[None]:
        try:
            yield
        except Transient as fault:
            if fault.kind in (AGENT_LOST, LOST):
                # Its calls in flight go on: the next attempt may want their replies.
                await self._gateway.close(context.episode.id, abandon_calls=False)
                with suppress(Fault):
                    await self.process(context).stop(services=True)
            raise

    async def _next_move(self, context: Context) -> Record:
        episode, process = context.episode, self.process(context)
        assert episode.attempt is not None
        if not (desk := self._gateway.desk(episode.id, episode.attempt)):
            await process.reattach()
            desk = await self._gateway.open(context.plan, episode, episode.attempt, process.socket)
        if episode.agent_hosts != (here := _here(context)):
            return context.record(agent_hosts=here)
        turn = desk.turn = desk.turn or asyncio.create_task(process.run(desk.access))
        if news := await desk.news(episode, _QUIET):
            return context.record(**news)
        if not turn.done():
            return context.record()
        if turn.exception():
            desk.turn = None
        return context.record(
            termination=await _ending(turn.result(), desk),
            agent=episode.agent | turn.result().state,
        )


def _here(context: Context) -> tuple[str, ...]:
    return () if context.plan.queues.private else (WORKER_QUEUE, MACHINE_QUEUE + this_machine())


def _raise_its_fault(desk: GatewaySession, said: str) -> None:
    if isinstance(desk.fault, Permanent):
        raise desk.fault
    if desk.fault:
        raise Transient(AGENT_LOST, f"It stopped after a fault: {desk.fault} {said}")


async def _ending(exit: Exit, desk: GatewaySession) -> str:
    """Raises a fault unless the agent's end was of its own making."""
    _raise_its_fault(desk, exit.said)
    if exit.killed:
        raise Transient(AGENT_LOST, exit.said)
    # Whatever its status: many an agent catches the error, and exits with 0.
    if desk.interrupted or await desk.held_up():
        raise Transient(AGENT_LOST, f"The gateway had been out of reach, or held up. {exit.said}")
    if exit.failed and desk.refusal:
        return desk.refusal
    if exit.fault and not (exit.fault.kind == NOT_STARTED and desk.heard):
        raise exit.fault
    if exit.termination == "completed" and desk.reply_ending:
        return desk.reply_ending
    return exit.termination
